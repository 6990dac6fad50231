"""Runs models on token ids: any number of sequences in, results out in the same order.

Running text has no sources. Its first token is only read, and never predicted.
"""

import copy
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from attnlab.batch import Batch, fill_rows, power_of_2, text_batch
from attnlab.config.settings import MAX_TOKENS
from attnlab.data.batching import WINDOWS_IN_A_RUN
from attnlab.errors import UserError
from attnlab.inference import compiled, interventions
from attnlab.inference.continuous_batching import (
    Bucket,
    Ids,
    Queue,
    bucket_by_length,
    in_threads,
    search_bucket,
    split_for_threads,
)
from attnlab.models.graph import GraphDefinition, Params
from attnlab.runtime.devices import make_mesh, memory_errors, place
from attnlab.search.loop import SearchResult
from attnlab.search.options import SearchOptions

OnProgress = Callable[[int], Any]
ROWS_PER_DEVICE = 64
_LARGE_MODEL = 2e7  # parameters
_SMALLEST_TEXT = 128  # tokens that a search of running text has room for
_TO_SAVE_MEMORY = (
    "Lower --batch_size or --beam_size (in training, search.beam_size), or split very long lines."
)


class Found(NamedTuple):
    ids: list[int]
    token_log_probs: list[float]
    log_prob: float
    score: float
    finished: bool


class TokenScores(NamedTuple):
    log_probs: np.ndarray
    likeliest: np.ndarray  # whether each token was the model's first choice


class Engine:
    """One model or an ensemble, on all local devices.

    Args:
        length_ratio, length_margin: an output ends after ratio x source tokens + margin.
        window: of running text. A model that is not recurrent never sees more tokens than that.
        precision: of float32 products. By default the highest for scores, and JAX's own for search.
    """

    def __init__(
        self,
        graphs: Sequence[GraphDefinition],
        params: Sequence[Params],
        *,
        length_ratio: float = 0,
        length_margin: int = 0,
        window: int = MAX_TOKENS,
        batch_size: int | None = None,
        dtype: str = "float32",
        precision: str | None = None,
    ) -> None:
        self.graphs, self.window, self.precision = graphs, window, precision
        self.recurrent = all(graph.carries_state for graph in graphs)
        self._mesh, self._dtype = make_mesh(), dtype
        self._length_ratio, self._length_margin = length_ratio, length_margin
        self._batch_size = batch_size or ROWS_PER_DEVICE * self._mesh.size
        self._given_batch_size = batch_size
        self._compiled: dict[Any, Callable[..., Any]] = {}
        self._without: list[str] = []
        self._patches: Mapping[str, Any] = {}
        self.use(params)

    def use(self, params: Sequence[Params]) -> None:
        """Takes other parameters, and keeps what is compiled."""
        self.params = []
        transposes = jax.default_backend() == "cpu" and self._dtype == "float32"
        for graph, own in zip(self.graphs, params, strict=False):
            arrays = (interventions.removing(graph, ()) | own).items()
            laid_out = (graph.transposed(*pair) if transposes else pair for pair in arrays)
            self.params.append({name: place(array, self._mesh) for name, array in laid_out})

    # Interventions

    def intervened(self, without: Sequence[str], patches: Mapping[str, Any]) -> "Engine":
        """A copy that shares the weights and what is compiled. It adds to earlier interventions."""
        if len(self.graphs) > 1:
            raise UserError("An ensemble has no heads of its own. Give one workdir.")
        (graph,), (params,) = self.graphs, self.params
        changed = copy.copy(self)
        changed._without, changed._patches = (
            [*self._without, *without],
            {**self._patches, **patches},
        )
        arrays = interventions.removing(graph, changed._without)
        arrays |= interventions.patching(graph, changed._patches) if changed._patches else {}
        changed.params = [params | place(arrays, self._mesh)]
        return changed

    def head_outputs(
        self, source: Sequence[int] | None, target: Sequence[int]
    ) -> interventions.Outputs:
        width, graph = power_of_2(max(16, len(source or ()), len(target))), self.graphs[0]
        batch = text_batch([target], 1, width)
        if source:
            batch = Batch.of(*(fill_rows([[side]], 1, width) for side in (source, target)))
        if "reader" not in self._compiled:
            self._compiled["reader"] = interventions.output_reader(graph, self._dtype)
        sizes = self._sizes(source, target)
        outputs = self._compiled["reader"](self.params[0], batch)
        return {name: own[: sizes[name.partition(":")[0]][0]] for name, own in outputs.items()}

    # Search

    def search(
        self,
        sources: Ids | None,
        options: SearchOptions,
        prefixes: Ids | None = None,
        numbers: Sequence[int] | None = None,
        on_progress: OnProgress | None = None,
        on_step: Callable[[Found], Any] | None = None,
        expected: Sequence[int] | None = None,
    ) -> list[list[Found]]:
        """The n best for each source. With its number, the seed fixes a source's samples.

        Without sources, the prefixes are prompts, and up to `options.max_length` tokens follow.
        `on_step` is given each row's best hypothesis so far, after every step. The usual limit on
        an output's length is raised to cover the one that is `expected`.
        """
        prefixes = prefixes or [[] for _ in sources or ()]
        if sources is None:
            limits = [len(prompt) + options.max_length for prompt in prefixes]
            options = dataclasses.replace(options, min_length=0, max_length=0)
        else:
            self._require_positions(sources, prefixes)
            lengths = zip(sources, prefixes, expected or [0] * len(sources), strict=True)
            limits = [self._limit(len(s), len(p), options, n) for s, p, n in lengths]
        queue = Queue(sources, prefixes, limits, numbers or range(len(prefixes)))
        window = self.window if sources is None and not self.recurrent else None
        rows = self._given_batch_size or self._search_rows(options.width)
        # XLA leaves a CPU's cores idle between a step's many small operations. A second search
        # fills the gaps.
        devices = self._mesh.size
        threads = 2 if jax.default_backend() == "cpu" and devices == 1 else 1

        found: list[list[Found]] = [[] for _ in prefixes]
        # A step costs in proportion to the KV cache's capacity, and few outputs come near their
        # limit. So rows are searched in a small cache, and those that outgrow it in a larger one.
        waiting, ratio = {index: queue.length(index) for index in range(len(found))}, 1.5
        while waiting:
            jobs = []
            for bucket in bucket_by_length(waiting, rows, devices):
                sizes = self._capacity(queue, bucket, ratio, options), devices, options, window
                for part in split_for_threads(bucket, threads):
                    jobs.append(search_bucket(self._call, queue, part, *sizes, bool(on_step)))
            with memory_errors(_TO_SAVE_MEMORY):
                for index, result, row in in_threads(jobs[::-1], threads):
                    start = 0 if sources else waiting[index]
                    if on_step:
                        on_step(_read_row(result, row, start)[0])
                    if result.complete[row]:
                        found[index] = _read_row(result, row, start)
                        del waiting[index]
                        if on_progress:
                            on_progress(1)
            ratio *= 4
        return found

    def _search_rows(self, width: int) -> int:
        """A large model keeps a CPU busy with few hypotheses, and more would only cost memory."""
        is_large = sum(one.parameter_count for one in self.graphs) > _LARGE_MODEL
        if is_large and jax.default_backend() == "cpu":
            return max(self._batch_size // width, 1)
        return self._batch_size * (2 if width == 1 else 1)

    def _limit(self, source: int, prefix: int, options: SearchOptions, expected: int = 0) -> int:
        usual = max(math.ceil(self._length_ratio * source), expected) + self._length_margin
        asked = options.max_length or min(max(prefix, options.min_length) + usual, MAX_TOKENS)
        bounds = [graph.longest_output(source) for graph in self.graphs]
        bounds += [
            b.max_positions and b.max_positions - source * (not b.has_encoder)
            for b in self.graphs
        ]
        return min([asked, *(max(bound, prefix, 1) for bound in bounds if bound is not None)])

    def _require_positions(self, sources: Ids | None, targets: Ids) -> None:
        for graph in (one for one in self.graphs if one.max_positions):
            for index, target in enumerate(targets):
                lengths = (len(sources[index]), len(target)) if sources else (len(target) - 1,)
                needed = max(lengths) if graph.has_encoder else sum(lengths)
                if needed > (graph.max_positions or needed):
                    raise UserError(
                        f"An input has {needed:,} tokens, and the model has learned only "
                        f"{graph.max_positions:,} positions. Split it into shorter ones."
                    )

    def _capacity(self, queue: Queue, bucket: Bucket, ratio: float, options: SearchOptions) -> int:
        if queue.sources is None:
            return power_of_2(max(_SMALLEST_TEXT, *(queue.limits[i] for i in bucket.indices)))
        forced = max(len(queue.prefixes[index]) for index in bucket.indices)
        forced = forced and power_of_2(forced)
        limits = (queue.limits[index] for index in bucket.indices)
        full = max(self._limit(bucket.width, forced, options), forced, *limits)
        small = max(forced, options.min_length) + int(ratio * bucket.width) + 8
        return full if full <= 1.25 * small else small

    def stepper(self, prompt: Sequence[int], rows: int, steps: int) -> Callable[..., np.ndarray]:
        """A function from each row's parent and token to the log-probabilities of its next token.

        It takes so many steps. In the first, each row must be given the prompt's last token.
        """
        context = prompt if self.recurrent else prompt[-(self.window - steps + 1) :]
        width = max(power_of_2(len(context) + steps), _SMALLEST_TEXT)
        width = width if self.recurrent else min(width, self.window)
        text = fill_rows([[context[:-1]]], 1, width)
        states = self._call(compiled.prefill_copies, text, capacity=width, copies=rows)

        def step(parents: np.ndarray, tokens: np.ndarray) -> np.ndarray:
            nonlocal states
            log_probs, states = self._call(compiled.step_from, states, parents, tokens)
            return np.asarray(log_probs)

        return step

    # Teacher forcing

    def score(
        self, sources: Ids | None, targets: Ids, on_progress: OnProgress | None = None
    ) -> list[TokenScores]:
        # A recurrent model reads its weights anew at each position, which only many rows repay.
        rows = self._batch_size * (8 if sources is None and self.recurrent else 1)
        scores = {}
        for index, own in self._for_each(compiled.score_rows, sources, targets, rows):
            scores[index] = TokenScores(*(x[: len(targets[index]) - (not sources)] for x in own))
            if on_progress:
                on_progress(1)
        return [scores[index] for index in range(len(targets))]

    def passages(self, length: int) -> list[tuple[slice, int]]:
        """Overlapping parts of a text, each with the number of its predictions that are repeats.

        The overlap gives context: a window for a recurrent model, else half of one.
        """
        size, overlap = self.window, self.window // 2
        if self.recurrent:
            size, overlap = WINDOWS_IN_A_RUN * self.window, self.window
        starts = range(0, max(length - 1 - overlap, 1), size - overlap)
        return [(slice(start, start + size + 1), overlap if start else 0) for start in starts]

    def attention(self, sources: Ids | None, targets: Ids) -> list[dict[str, np.ndarray]]:
        """For each example and each kind that the model has: (layers, heads, queries, keys).

        A layer that gives no weights, or has fewer heads than another, is filled up with zeros.
        """
        maps, rows = {}, max(self._batch_size // 8, 1)
        for index, kinds in self._for_each(compiled.attend_rows, sources, targets, rows):
            sizes = self._sizes(sources[index] if sources else None, targets[index])
            maps[index] = {
                kind: _stacked(kinds[kind], *sizes[kind])
                for kind in sizes
                if jax.tree.leaves(kinds[kind])
            }
        return [maps[index] for index in range(len(targets))]

    def _sizes(
        self, source: Sequence[int] | None, target: Sequence[int]
    ) -> dict[str, tuple[int, int]]:
        """The queries and the keys of each kind of attention."""
        given, written = len(source or ()), len(target) - (not source)
        read = written if self.graphs[0].has_encoder else given + written
        return {"cross": (written, given), "encoder": (given, given), "decoder": (read, read)}

    def attention_kinds(self) -> list[str]:
        """Found from shapes alone."""
        batch, graph = Batch.of(*[fill_rows([], 1, 2)] * 2), self.graphs[0]
        weights = jax.eval_shape(
            lambda params: compiled.attend_rows([graph.bind(params)], batch), graph.shapes
        )
        return [kind for kind, layers in weights.items() if jax.tree.leaves(layers)]

    def embed(self, sources: Ids) -> np.ndarray:
        self._require_positions(sources, [[]] * len(sources))
        vectors: dict[int, np.ndarray] = {}
        for batch in self._batches(list(map(len, sources)), self._batch_size):
            rows = self._run(compiled.embed_rows, batch.rows(sources))
            vectors.update(zip(batch.indices, rows, strict=False))
        return np.array([vectors[index] for index in range(len(sources))])

    def _batches(self, lengths: list[int], rows: int) -> Iterator[Bucket]:
        for bucket in bucket_by_length(dict(enumerate(lengths)), rows, self._mesh.size):
            yield from bucket.batches()

    def _for_each(
        self, function: Callable[..., Any], sources: Ids | None, targets: Ids, rows: int
    ) -> Iterator[tuple[int, Any]]:
        """Each example's index, and its row of the function's result."""
        self._require_positions(sources, targets)
        lengths = [
            max(len(sources[index]), len(target)) if sources else len(target) - 1
            for index, target in enumerate(targets)
        ]
        for part in self._batches(lengths, rows):
            if sources:
                batch = Batch.of(part.rows(sources), part.rows(targets))
            else:
                batch = text_batch([targets[i] for i in part.indices], part.batch_size, part.width)
            result = self._run(function, batch)
            for row, index in enumerate(part.indices):
                yield index, jax.tree.map(lambda rows, row=row: rows[row], result)

    def _run(self, function: Callable[..., Any], *inputs: Any) -> Any:
        with memory_errors(_TO_SAVE_MEMORY):
            return jax.device_get(self._call(function, *inputs))

    def _call(self, function: Callable[..., Any], *inputs: Any, **static: Any) -> Any:
        precision = self.precision or ("highest" if function is compiled.score_rows else "default")
        if jax.default_backend() == "cpu":  # where all are the same, one compilation serves
            precision = "default"
        key = (function, precision, *static.items())
        if key not in self._compiled:
            made = compiled.compile_function(
                function, tuple(self.graphs), self._mesh, self._dtype, precision, **static
            )
            self._compiled.setdefault(key, made)  # another thread may have been quicker
        return self._compiled[key](self.params, *inputs)


def _stacked(layers: Sequence[np.ndarray | None], queries: int, keys: int) -> np.ndarray:
    heads = max(len(layer) for layer in layers if layer is not None)
    stack = np.zeros((len(layers), heads, queries, keys), np.float32)
    for own, layer in zip(stack, layers, strict=True):
        if layer is not None:
            own[: len(layer)] = layer[:, :queries, :keys]
    return stack


def _read_row(result: SearchResult, row: int, start: int) -> list[Found]:
    best = result.best
    return [
        Found(
            best.tokens[row, rank, start : start + length].tolist(),
            best.token_log_probs[row, rank, start : start + length].tolist(),
            float(best.log_probs[row, rank]),
            float(result.scores[row, rank]),
            bool(best.finished[row, rank]),
        )
        for rank, length in enumerate(best.lengths[row].tolist())
        if best.log_probs[row, rank] != -np.inf
    ]
