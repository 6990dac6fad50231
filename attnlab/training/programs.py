"""What is built and compiled for a run, and what the runs of a study share of that."""

import dataclasses
import functools

import jax
import optax
from ml_collections import ConfigDict

from attnlab.config.settings import corpus_kind
from attnlab.errors import UserError
from attnlab.models.build import build_graph
from attnlab.models.graph import frozen_names
from attnlab.runs.config import parts_of
from attnlab.runs.workdir import Workdir
from attnlab.runtime.devices import make_mesh
from attnlab.training.code_sample import CodeSample, sample_code
from attnlab.training.distillation import Distillation
from attnlab.training.optimizer import CHOICES, make_optimizer
from attnlab.training.step import TrainStep, make_train_step

VocabularySizes = tuple[int | None, int]  # the source's is None if both sides share one


class Programs:
    """A config's model, optimizer and training step. Each is built when it is first needed."""

    def __init__(self, config: ConfigDict, vocabulary_sizes: VocabularySizes) -> None:
        self._config, self._vocabulary_sizes = config, vocabulary_sizes
        self.graph = build_graph(config, *vocabulary_sizes)
        self.mesh = make_mesh(jax.devices())
        # The paths that attention took when the step was traced.
        self.attention_paths: set[str] = set()

    @functools.cached_property
    def distillation(self) -> Distillation | None:
        if not self._config.train.teacher:
            return None
        return Distillation.of(self._config, self.graph, self._vocabulary_sizes)

    @functools.cached_property
    def frozen(self) -> set[str]:
        """The names of the parameters that the run does not train."""
        names = self.graph.shapes.keys()
        frozen = frozen_names(self._config.train.freeze, names)
        if self.distillation and self.distillation.layers:
            frozen |= names - self.graph.mixer_parameters(self.distillation.layers)
            if frozen == names:
                raise UserError(
                    "train.distill=layers trains only the new mixers, and they have no parameter "
                    "to train. Choose a mixer that has some, or unfreeze them in train.freeze."
                )
        return frozen

    @functools.cached_property
    def optimizer(self) -> optax.GradientTransformation:
        config = self._config
        (construct,) = parts_of(config, CHOICES).constructors("train.optimizer", config)
        return make_optimizer(config.train, construct, self.graph.matrices, self.frozen)

    @functools.cached_property
    def code_sample(self) -> CodeSample:
        return sample_code(self._config)

    def train_step(self, config: ConfigDict) -> TrainStep:
        """Returns the compiled step, set to a run's seed and learning rate."""
        rate = config.train.learning_rate
        return dataclasses.replace(self._train_step, seed=config.seed, learning_rate=rate)

    @functools.cached_property
    def _train_step(self) -> TrainStep:
        train = self._config.train
        return make_train_step(
            self.graph,
            self.optimizer,
            self.mesh,
            label_smoothing=train.label_smoothing,
            microbatches=train.microbatches,
            dtype=train.dtype,
            precision=train.precision,
            parallelism=train.parallelism,
            shard_state=train.shard_state,
            frozen=self.frozen,
            distillation=self.distillation,
        )


def programs_key(config: ConfigDict) -> str:
    """Is equal for configs that have the same programs.

    The seed and the learning rate are arguments of the compiled step, so they may differ. An
    optimizer whose constructor takes the rate is the exception.
    """
    train = config.train.to_dict()
    if not parts_of(config, CHOICES).takes("train.learning_rate"):
        del train["learning_rate"]
    return str((config.plugins, corpus_kind(config), config.model.to_dict(), train))


@dataclasses.dataclass
class SharedWork:
    """What one run leaves for the next run in the same process. A study's worker holds one.

    Its holder must make sure that the code, plugins included, stays the same.
    """

    programs: dict[tuple[str, VocabularySizes], Programs] = dataclasses.field(default_factory=dict)
    prepared: dict[str, Workdir] = dataclasses.field(default_factory=dict)  # by the data settings

    def programs_for(self, config: ConfigDict, vocabulary_sizes: VocabularySizes) -> Programs:
        if (key := (programs_key(config), vocabulary_sizes)) not in self.programs:
            self.programs[key] = Programs(config, vocabulary_sizes)
        return self.programs[key]
