"""A trained model on lists of texts: a kind of corpus around compiled functions on ids."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict
from numpy.typing import ArrayLike

from attnlab.batch import END, Batch, Rows, power_of_2
from attnlab.config.settings import corpus_kind
from attnlab.data.vocabulary import Vocabulary
from attnlab.errors import UserError
from attnlab.inference import continuous_batching, interventions, teacher_forcing
from attnlab.inference.compiled import Compiled
from attnlab.inference.continuous_batching import TokenHypothesis
from attnlab.inference.interventions import Activations, Outputs, Patches
from attnlab.inference.next_words import MOST_TOKENS, NextWord, next_words
from attnlab.inference.requests import Request, batch_of, require_positions
from attnlab.inference.teacher_forcing import OnProgress
from attnlab.inference.windows import score_in_windows
from attnlab.kinds import kind_of
from attnlab.kinds.base import CorpusKind
from attnlab.models.graph import GraphDefinition, Params
from attnlab.runs.checkpoints import save_model
from attnlab.runs.workdir import Workdir
from attnlab.search.options import SearchOptions
from attnlab.trained.results import Hypothesis, Likelihood, Scored, Tokenized

DEFAULT_NEW_TOKENS = 100
MAX_NEXT_WORDS = 1000


@dataclasses.dataclass(frozen=True)
class TrainedModel:
    """One model, or an ensemble. Every method that changes it returns a copy.

    `first_line` is the number of the first text, which messages and sampling use.
    """

    kind: CorpusKind
    compiled: Compiled
    # The workdir that the model, or an ensemble's first member, was loaded from.
    workdir: Workdir | None = None
    steps: Sequence[Sequence[int]] = ()  # for each member, the checkpoints that were averaged
    plugins: Sequence[Path] = ()
    removed_sites: Sequence[str] = ()

    @classmethod
    def of(cls, config: ConfigDict, vocabulary: Vocabulary, compiled: Compiled) -> "TrainedModel":
        return cls(kind_of(config)(config, vocabulary, compiled.graphs), compiled)

    @property
    def config(self) -> ConfigDict:
        return self.kind.config

    @property
    def vocabulary(self) -> Vocabulary:
        return self.kind.vocabulary

    @property
    def graph(self) -> GraphDefinition:
        """The model's structure, or that of an ensemble's first member."""
        return self.compiled.graphs[0]

    def single_graph(self, needed_for: str) -> GraphDefinition:
        """The model's structure. An ensemble is refused."""
        if len(self.compiled.graphs) > 1:
            raise UserError(f"An ensemble has no {needed_for} of its own. Give one workdir.")
        return self.graph

    # Teacher forcing

    def tokenize(self, texts: list[str]) -> list[Tokenized]:
        tokenizer = self.vocabulary.source
        public_ids = tokenizer.public_ids()
        return [
            Tokenized([public_ids[token] for token in ids], tokenizer.pieces(ids))
            for ids in map(self.kind.input_ids, texts)
        ]

    def likelihoods(
        self,
        texts: list[str],
        targets: list[str] | None,
        first_line: int = 1,
        truncate_prompt: bool = False,
    ) -> list[Likelihood]:
        requests = self.kind.scoring_requests(texts, targets, first_line, truncate_prompt)
        scores = score_in_windows(self.compiled, requests, list(map(self.kind.windows, requests)))
        return [
            Likelihood(
                text=text,
                tokens=self.vocabulary.target.pieces(request.continuation),
                token_log_probs=log_probs.tolist(),
                log_prob=float(log_probs.sum()),
                is_greedy=bool(likeliest.all()),
            )
            for text, request, (log_probs, likeliest) in zip(
                targets or texts, requests, scores.by_request, strict=True
            )
        ]

    def logits(self, texts: list[str], targets: list[str] | None) -> list[np.ndarray]:
        columns = self.vocabulary.target.internal_ids()
        requests = self.kind.logit_requests(texts, targets)
        return [logits[:, columns] for logits in teacher_forcing.logits(self.compiled, requests)]

    def apply(self, params: Mapping[str, ArrayLike], ids: ArrayLike) -> jax.Array:
        """Computes the logits after each id, in a way that JAX can trace and differentiate."""
        graph, tokenizer = self.single_graph("parameters"), self.vocabulary.target
        if corpus_kind(self.config) != "text":
            raise UserError("apply is for language models. For this model, use model.module.")
        if len(self.compiled.interventions) > 1:
            raise UserError("apply takes one patch for all rows, and this model has several.")
        for name, array in params.items():
            self._require_shape(name, np.shape(array))
        ids, columns = jnp.asarray(ids), jnp.array(tokenizer.internal_ids())
        if ids.ndim not in (1, 2) or not ids.size or not jnp.issubdtype(ids.dtype, jnp.integer):
            raise UserError("ids must be integers, in the shape (length,) or (batch, length).")
        rows = ids.reshape(-1, ids.shape[-1])
        require_positions([graph], [Request(None, range(rows.shape[1]), [END])])
        is_known = ((rows >= 0) & (rows < len(columns))).all(axis=1)
        if not isinstance(is_known, jax.core.Tracer) and not is_known.all():
            raise UserError(f"ids must be from 0 to {len(columns) - 1}, as `tokenize` gives them.")

        weights = {
            name: jnp.asarray(params[name]) if name in params else self._weight(name)
            for name in graph.shapes
        }
        weights |= self.compiled.interventions[0]
        logits = _logits_after(graph, self.compiled.dtype, weights, columns[rows])[..., columns]
        # Under jit, an unknown id cannot raise an error, and JAX would read another token for it.
        return jnp.where(is_known[:, None, None], logits, jnp.nan).reshape(*ids.shape, -1)

    def embed(self, sources: list[str]) -> np.ndarray:
        source_ids = self.kind.source_ids(sources)
        if not self.single_graph("sentence embedding").has_encoder:
            raise UserError("This model has no encoder, and so no sentence embedding.")
        return teacher_forcing.embed(self.compiled, source_ids)

    # Search

    def hypotheses(
        self,
        sources: list[str],
        options: SearchOptions,
        prefixes: list[str] | None = None,
        first_line: int = 1,
        on_progress: OnProgress | None = None,
        expected_lengths: Sequence[int] | None = None,
    ) -> list[list[Hypothesis]]:
        """Finds the n best outputs for each source."""
        n_bests = self.kind.search(
            self.compiled, sources, options, prefixes, first_line, on_progress, expected_lengths
        )
        pieces = self.vocabulary.target.pieces
        return [
            [Hypothesis(self.as_line(ids), pieces(ids), *scores) for ids, *scores in n_best]  # type: ignore[arg-type]
            for n_best in n_bests
        ]

    def as_line(self, ids: Sequence[int]) -> str:
        """Decodes an output. Line breaks and tabs become spaces, so that it stays one field."""
        return " ".join(self.vocabulary.target.decode(ids).splitlines()).replace("\t", " ")

    def generations(
        self,
        prompts: list[str],
        options: SearchOptions,
        first_line: int = 1,
        truncate_prompt: bool = False,
        on_text: Callable[[str], object] | None = None,
    ) -> list[list[Scored]]:
        """Continues each prompt as `continuations` does, and puts the prompt before each text."""
        requests = self.kind.prompt_requests(prompts, None, first_line, truncate_prompt)
        if self.vocabulary.target.normalises_spaces:  # the continuation brings its own space
            prompts = [prompt.rstrip(" \t") for prompt in prompts]
        on_continuation = on_text and (lambda text: on_text(prompts[0] + text))
        n_bests = self.continuations(requests, options, first_line, on_continuation)
        return [
            [dataclasses.replace(output, text=prompt + output.text) for output in n_best]
            for prompt, n_best in zip(prompts, n_bests, strict=True)
        ]

    def continuations(
        self,
        requests: list[Request],
        options: SearchOptions,
        first_line: int = 1,
        on_text: Callable[[str], object] | None = None,
    ) -> list[list[Scored]]:
        """Finds the n best continuations of each prompt.

        For a single request, `on_text` is called with the text so far after each token.
        """
        tokenizer = self.vocabulary.target
        count = options.max_length or max(DEFAULT_NEW_TOKENS, options.min_length)
        # A tokenizer that normalises spaces writes a line break as END, which then ends nothing.
        ends = () if tokenizer.normalises_spaces else (END, *tokenizer.other_ends)
        options = dataclasses.replace(options, max_length=count, ends=ends, writes_unknown=False)

        def scored(request: Request, output: TokenHypothesis) -> Scored:
            written = [END if token in ends else token for token in output.ids]
            text = tokenizer.continuation(request.prompt, written)
            pieces = tokenizer.pieces(output.ids)
            return Scored(text, pieces, output.token_log_probs, output.log_prob)

        longest_prompt = max((len(request.prompt) for request in requests), default=0)
        n_bests = continuous_batching.search(
            self.compiled,
            requests,
            options,
            self.config.search,
            numbers=range(first_line - 1, first_line + len(requests)),
            window=self.kind.sliding_window(longest_prompt + count - 1),
            on_step=on_text and (lambda output: on_text(scored(requests[0], output).text)),
        )
        return [
            [scored(request, output) for output in n_best]
            for request, n_best in zip(requests, n_bests, strict=True)
        ]

    def next_words(
        self, prompts: list[str], count: int, truncate_prompt: bool = False
    ) -> list[list[NextWord]]:
        if not 1 <= count <= MAX_NEXT_WORDS:
            raise UserError(f"Ask for 1 to {MAX_NEXT_WORDS:,} next words, not {count}.")
        requests, words = self.kind.prompt_requests(prompts, truncate_prompt=truncate_prompt), []
        for compiled, indices in self.compiled.by_intervention(len(requests)):
            for prompt in (requests[index].prompt for index in indices):
                window = self.kind.sliding_window(len(prompt) + MOST_TOKENS - 1)
                words.append(next_words(compiled, prompt, self.vocabulary.target, count, window))
        return words

    # Looking inside

    def site_outputs(self, requests: list[Request], sites: list[str]) -> list[Outputs]:
        """Reads what the sites write at each position of each request."""
        require_positions([self.graph], requests)
        read, results = interventions.output_reader(self.graph, self.compiled.dtype), []
        for compiled, indices in self.compiled.by_intervention(len(requests)):
            for request in (requests[index] for index in indices):
                batch = batch_of([[request]], 1, power_of_2(max(16, request.length)))
                padded = read(compiled.params[0] | compiled.interventions[0], batch)
                sizes, outputs = teacher_forcing.attention_sizes(self.graph, request), Outputs()
                for site in sites:
                    positions, _ = sizes[site.partition(":")[0]]
                    outputs[site] = activations = padded[site][:positions].view(Activations)
                    activations.after_start = self.kind.has_start_token(request)
                results.append(outputs)
        return results

    def logit_lens(self, texts: list[str], targets: list[str] | None) -> list[np.ndarray]:
        """Applies the final norm and the output layer to the residual stream after each layer."""
        sites = interventions.site_names(self.single_graph("layers"), ["decoder:*.residual"])
        requests = self.kind.logit_requests(texts, targets)
        columns, lenses = self.vocabulary.target.internal_ids(), []
        for request, outputs in zip(requests, self.site_outputs(requests, sites), strict=True):
            stream = np.concatenate([x[1 - len(request.tokens) :] for x in outputs.values()])
            logits = teacher_forcing.project(self.compiled, [stream], from_stream=True)
            lenses.append(logits[:, columns].reshape(len(sites), -1, len(columns)))
        return lenses

    # Changing it

    def without_warnings(self) -> "TrainedModel":
        return dataclasses.replace(self, kind=dataclasses.replace(self.kind, warnings=None))

    def intervene(
        self, without: Sequence[str] = (), patches: Sequence[Patches] = ({},)
    ) -> "TrainedModel":
        """Removes and patches sites. `patches` has one entry in all, or one for each text."""
        graph = self.single_graph("heads")
        removed = interventions.site_names(graph, without)
        by_site = [
            {site: x for key, x in patch.items() for site in interventions.site_names(graph, [key])}
            for patch in patches
        ]
        combined = [
            interventions.overlaid(earlier, later, removed)
            for earlier, later in interventions.zip_by_text(self.kind.patches, by_site)
        ]
        removed = [*self.removed_sites, *removed]
        arrays = [interventions.as_arrays(graph, removed, patch) for patch in combined]
        return dataclasses.replace(
            self,
            kind=dataclasses.replace(self.kind, patches=combined),
            compiled=self.compiled.with_interventions(arrays),
            removed_sites=removed,
        )

    @property
    def params(self) -> Params:
        return {name: self._weight(name) for name in self.single_graph("parameters").shapes}

    def _weight(self, name: str) -> jax.Array:
        return self.graph.parameter(self.compiled.params[0], name)

    def _require_shape(self, name: str, shape: tuple[int, ...]) -> None:
        if name not in self.graph.shapes:
            raise UserError(f"There is no parameter {name!r}. `model.params` has the names.")
        if shape != (wanted := self.graph.shapes[name].shape):
            raise UserError(f"{name} needs finite numbers in the shape {wanted}.")

    def with_params(self, params: Mapping[str, ArrayLike]) -> "TrainedModel":
        """Replaces the weights of these names, and keeps the others."""
        changed = self.params
        for name, given in params.items():
            array = np.array(given, np.float32)
            self._require_shape(name, array.shape)
            if not np.isfinite(array).all():
                raise UserError(f"{name} needs finite numbers in the shape {array.shape}.")
            changed[name] = array  # type: ignore[assignment]
        return dataclasses.replace(self, compiled=self.compiled.with_params([changed]))

    def save(self, workdir: Workdir) -> None:
        if self.removed_sites or any(self.kind.patches):
            raise UserError("Interventions are not saved. Change the weights with with_params.")
        splits = {
            name: rows
            for name in ("dev", "test")
            if self.workdir and (rows := self.workdir.read_split(name))
        }
        params = self.params
        with workdir.locked_for_a_model():
            save_model(workdir, self.config, self.vocabulary, params, self.plugins, splits)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _logits_after(graph: GraphDefinition, dtype: str, params: Params, ids: jax.Array) -> jax.Array:
    """Runs a language model on rows of its own ids, each of which is one sequence."""
    ones = jnp.ones_like(ids)
    target = Rows(jnp.roll(ids, -1, axis=1), ones, ones.cumsum(axis=1) - 1)
    batch = Batch.of(None, target)._replace(before=ids[:, 0])
    return graph.bind(params, dtype, packed=False)(batch)
