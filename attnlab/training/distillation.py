"""Distillation: the losses by which a student learns from a teacher, and the checks of a teacher.

With train.distill=logits, the student learns the teacher's next-token distribution. With layers,
each new mixer reads what the teacher's layer read, and learns what the teacher's mixer wrote. So
all new mixers learn at once, from one pass of the teacher (Zhang et al., 2024).
"""

import dataclasses
import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float
from ml_collections import ConfigDict

from attnlab.attention.dropout import DropoutKey
from attnlab.batch import Batch
from attnlab.config.layers import Origin, flatten, override
from attnlab.config.settings import corpus_kind
from attnlab.data.builtin import token_weights
from attnlab.data.examples import Example
from attnlab.data.vocabulary import Vocabulary
from attnlab.errors import UserError
from attnlab.inference.compiled import Compiled, Models
from attnlab.inference.requests import Request, batches_by_length
from attnlab.kinds.base import CorpusKind
from attnlab.models.build import build_graph
from attnlab.models.graph import GraphDefinition
from attnlab.models.seq2seq import Carry, Seq2Seq
from attnlab.models.transformer import LayerRecord, Stack
from attnlab.runs.config import resolve_stored
from attnlab.runs.migrations import read_config
from attnlab.runs.workdir import Workdir
from attnlab.training.loss import summed_divergence

ONLY_FOR_TRAINING = "dropout", "remat", "fused"  # the ends of keys that change no score
_STACK_SHAPE = "kind", "layers", "features"


@dataclasses.dataclass(frozen=True)
class Distillation:
    teacher: GraphDefinition
    layers: tuple[str, ...] = ()  # the layers whose mixers learn; none if the logits are learnt

    @classmethod
    def of(
        cls, config: ConfigDict, student: GraphDefinition, vocabulary_sizes: tuple[int | None, int]
    ) -> "Distillation":
        teacher = stored_graph(Workdir(config.train.teacher), config, vocabulary_sizes)
        packs = corpus_kind(config) == "pairs" and student.takes_packed_rows
        if teacher.longest_output(0) is not None or (packs and not teacher.takes_packed_rows):
            raise UserError(
                f"The teacher {config.train.teacher} cannot read the student's batches, which are "
                f"packed or too long for its family. Choose a Transformer as the teacher."
            )
        if config.train.distill == "logits":
            return cls(teacher)
        if not (layers := student.layers_with_other_mixers(teacher)):
            raise UserError(
                "train.distill=layers trains the mixers that differ from the teacher's, and none "
                "does. Name a new one, as in --config.model.decoder.mixers=attention,gated_delta."
            )
        return cls(teacher, tuple(layers))

    @property
    def loss_name(self) -> str:
        return "layer_error" if self.layers else "kl"

    def require_positions(self, needed: int, remedy: str) -> None:
        if needed > (rows := self.teacher.max_positions or needed):
            raise UserError(
                f"The teacher has {rows:,} learned positions, and this run needs {needed:,}. "
                f"{remedy}."
            )

    def summed_losses(
        self,
        student: Seq2Seq,
        teacher: Seq2Seq,
        batch: Batch,
        dropout_key: DropoutKey = None,
        carry: Carry | None = None,
    ) -> tuple[Float[Array, "parts"], Carry | None]:
        """Sums each new mixer's error, or else the one KL, over weighted tokens.

        The loss is the mean of these parts. The student's carry is returned too.
        """
        if not self.layers:
            divergence, carry = summed_divergence(student, teacher, batch, dropout_key, carry)
            return divergence[None], carry
        records = taught_records(student, teacher, batch, dropout_key)
        row_weights = batch.weights.sum(axis=1)
        return jnp.stack([_row_errors(*records[x]) @ row_weights for x in self.layers]), carry

    def mean_losses(
        self, student_and_teacher: Compiled, requests: Sequence[Request], kind: CorpusKind
    ) -> np.ndarray:
        """Measures each part of the loss as training does, but without dropout."""
        by_token = token_weights(kind.config.data.train, kind.vocabulary.target)
        sums, weight = 0.0, 0.0
        rows, devices = student_and_teacher.batch_size // 4, student_and_teacher.mesh.size
        for batch in batches_by_length(requests, rows, devices):
            batch = batch._replace(weights=batch.weights * by_token[batch.target.tokens])
            sums += student_and_teacher.fetch(_summed_losses, batch, distillation=self).sum(axis=0)
            weight += batch.weights.sum()
        return np.asarray(sums) / max(weight, 1)


def dev_requests(kind: CorpusKind, examples: Sequence[Example]) -> list[Request]:
    """Reads each document alone. A limited dev set has passages that never meet in training."""
    starts = [index for index, x in enumerate(examples) if index == 0 or not x.continues]
    documents = (examples[start:end] for start, end in itertools.pairwise([*starts, None]))
    return [request for document in documents for request in kind.training_requests(document)]


def _summed_losses(
    models: Models, batch: Batch, *, distillation: Distillation
) -> Float[Array, "1 parts"]:
    student, teacher = models
    return distillation.summed_losses(student, teacher, batch)[0][None]


def taught_records(
    student: Seq2Seq, teacher: Seq2Seq, batch: Batch, dropout_key: DropoutKey = None
) -> dict[str, tuple[LayerRecord, LayerRecord]]:
    """Runs each of the student's layers on the teacher's input. Returns both records, by layer."""
    students, teachers = _recording_stacks(student), _recording_stacks(teacher)
    teacher.run(batch)
    for path, stack in students.items():
        stack.teacher_records = nnx.data(teachers[path].records)
    student.run(batch, dropout_key)
    return {
        f"{path}.layers.{index}": both
        for path, stack in students.items()
        for index, both in enumerate(
            zip(stack.records or (), stack.teacher_records or (), strict=True)
        )
    }


def _recording_stacks(model: Seq2Seq) -> dict[str, Stack]:
    stacks = {
        ".".join(map(str, path)): module
        for path, module in nnx.iter_modules(model)
        if isinstance(module, Stack)
    }
    for stack in stacks.values():
        stack.records = nnx.data([])
    return stacks


def _row_errors(student: LayerRecord, teacher: LayerRecord) -> Float[Array, "batch"]:
    """Divides each row's mean squared error by the variance of the teacher's output in that row.

    A sequence's first position is left out, since its outputs can be hundreds of times the others.
    """
    _, segments, positions = teacher.inputs
    counts = ((segments != 0) & (positions > 0))[..., None]
    wanted = jax.lax.stop_gradient(jnp.float32(teacher.mixer_output))
    size = jnp.maximum(counts.sum(axis=(1, 2), keepdims=True) * wanted.shape[-1], 1)

    def mean(x: Array) -> Float[Array, "batch 1 1"]:
        return jnp.where(counts, x, 0).sum(axis=(1, 2), keepdims=True) / size

    variance = mean((wanted - mean(wanted)) ** 2)
    return jnp.ravel(mean((student.mixer_output - wanted) ** 2) / (variance + 1e-12))


# The teacher


def stored_graph(
    workdir: Workdir, student: ConfigDict, vocabulary_sizes: tuple[int | None, int]
) -> GraphDefinition:
    """Builds a trained model with the student's settings for training, so that the two compare."""
    config = resolve_stored(read_config(workdir))
    for_training = {
        key: value
        for key, value in flatten(student).items()
        if key.startswith("model.") and key.endswith(ONLY_FOR_TRAINING) and key in flatten(config)
    }
    return build_graph(override(config, for_training, Origin.STORED), *vocabulary_sizes)


def require_suitable_teacher(config: ConfigDict) -> None:
    """Refuses a teacher whose settings do not go with the student's."""
    path = config.train.teacher
    teacher = resolve_stored(read_config(Workdir(path)))
    if (corpus_kind(teacher), teacher.model.labels) != (corpus_kind(config), config.model.labels):
        raise UserError(
            f"The teacher {path} is for another kind of corpus than {config.data.train}. A "
            f"language model teaches on documents, and other models teach on pairs."
        )
    if config.train.distill != "layers":
        return
    keys = [f"model.{half}.{name}" for half in ("encoder", "decoder") for name in _STACK_SHAPE]
    if not config.train.init_from or any(config[key] != teacher[key] for key in keys):
        raise UserError(
            f"train.distill=layers trains only the new mixers, so the student must start from the "
            f"teacher's other weights, at its width and depth. Set train.init_from={path}."
        )
    if config.model.attention.cache_budget or teacher.model.attention.cache_budget:
        raise UserError(
            "train.distill=layers cannot work with model.attention.cache_budget. Use "
            "train.distill=logits."
        )


def require_teachers_vocabulary(config: ConfigDict, vocabulary: Vocabulary) -> None:
    teachers = Workdir(config.train.teacher).read_vocabulary()
    if teachers.sizes != vocabulary.sizes or not teachers.same_as(vocabulary):
        raise UserError(
            f"The teacher {config.train.teacher} has another vocabulary than this run. Start from "
            f"it with train.init_from={config.train.teacher}, or give this run the teacher's "
            f"tokenizer: its data.pretrained_tokenizer, or its corpus and data settings."
        )
