"""One pass over given tokens: their scores, logits and attention weights, in the order asked."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import special

from attnlab.batch import END, START, UNKNOWN, Batch, fill_rows, in_chunks, power_of_2, round_up
from attnlab.data.batching import pack
from attnlab.inference import compiled
from attnlab.inference.compiled import Compiled
from attnlab.inference.continuous_batching import TokenHypothesis
from attnlab.inference.requests import Request, batch_of, bucket_by_length, require_positions
from attnlab.models.graph import GraphDefinition

OnProgress = Callable[[int], Any]
States = list[np.ndarray]  # for each model of an ensemble: (positions, features)

_LOGITS_AT_ONCE = 2**24
_PACKED_WIDTH, _FEWEST_TO_PACK = 256, 8


class TokenScores(NamedTuple):
    log_probs: np.ndarray
    likeliest: np.ndarray  # whether each token was the model's first choice, and not <unk>


def score(
    run: Compiled, requests: Sequence[Request], on_progress: OnProgress | None = None
) -> list[TokenScores]:
    """Of each continuation. Logits are computed only where one of those tokens is predicted."""
    ends = np.cumsum([0, *(len(one.continuation) for one in requests)])
    log_probs, likeliest = np.zeros(ends[-1]), np.zeros(ends[-1], bool)

    def positions() -> Iterator[tuple[np.ndarray, ...]]:
        for index, states in _states(run, requests):
            _, prompt, continuation = requests[index]
            own = (x[len(prompt) - 1 :][: len(continuation)] for x in states)
            yield np.arange(*ends[index : index + 2]), np.array(continuation, np.int32), *own
            if on_progress:
                on_progress(1)

    output_layer = run.for_tokens(ends[-1])
    for places, (tokens, *states) in _in_blocks(run, positions(), ends[-1]):
        found = output_layer.fetch(compiled.score_states, states, tokens)
        log_probs[places], likeliest[places] = (x[: len(places)] for x in found)
        likeliest[places] &= tokens[: len(places)] != UNKNOWN  # <unk> is never the right word
    return [TokenScores(log_probs[a:b], likeliest[a:b]) for a, b in itertools.pairwise(ends)]


def logits(run: Compiled, requests: Sequence[Request]) -> list[np.ndarray]:
    """For each request, (positions, vocabulary). Its last token is not read."""
    found = {index: project(run, states) for index, states in _states(run, requests)}
    return [found[at][: len(one.tokens) - 1] for at, one in enumerate(requests)]


def likeliest_labels(run: Compiled, sources: Sequence[Sequence[int]]) -> list[TokenHypothesis]:
    found = []
    for own in logits(run, [Request(ids, [START], [END] * len(ids)) for ids in sources]):
        log_probs = special.log_softmax(own[:-1], axis=1)[:, UNKNOWN + 1 :]
        best, each = log_probs.argmax(axis=1) + UNKNOWN + 1, [*log_probs.max(axis=1).tolist(), 0.0]
        found.append(
            TokenHypothesis([*best.tolist(), END], each, sum(each), sum(each) / len(each), True)
        )
    return found


def project(run: Compiled, states: States, from_stream: bool = False) -> np.ndarray:
    count = len(states[0])
    blocks = _in_blocks(run, iter([(np.arange(count), *states)]), count)
    each = [run.fetch(compiled.project_states, own, from_stream=from_stream) for _, own in blocks]
    return np.concatenate(each)[:count]


def _in_blocks(
    run: Compiled, parts: Iterator[tuple[np.ndarray, ...]], total: int
) -> Iterator[tuple[np.ndarray, list[np.ndarray]]]:
    """The rows of all parts in blocks of one size, for the output layer. All arrays but the first
    are padded.
    """
    vocab = run.graphs[0].shapes["target_table"].shape[0]
    most = min(power_of_2(_LOGITS_AT_ONCE // vocab) // 2, 1024)
    size = round_up(16 if total <= 32 else min(most, 128) if total <= 256 else most, run.mesh.size)
    waiting, count = [], 0
    for part in itertools.chain(parts, [None]):
        if part is not None:
            waiting.append(part)
            count += len(part[0])
        if count >= size or (part is None and count):
            arrays = [np.concatenate(column) for column in zip(*waiting, strict=True)]
            done = count if part is None else count - count % size
            for start in range(0, done, size):
                places, *others = (x[start : start + size] for x in arrays)
                spare = [(0, size - len(places))]
                yield places, [np.pad(x, spare + [(0, 0)] * (x.ndim - 1)) for x in others]
            waiting, count = [tuple(x[done:] for x in arrays)], count - done


def _states(run: Compiled, requests: Sequence[Request]) -> Iterator[tuple[int, States]]:
    """Each request's index, and what the output layer reads at its positions.

    A text that another one begins with is not read again, as with one-token answers to a question.
    """
    for own, indices in run.groups(len(requests)):
        served: dict[int, list[int]] = {}  # by the index of a request that is run
        inputs = {at: requests[at].tokens[:-1] for at in indices if requests[at].continuation}
        longer = -1
        for at in sorted(inputs, key=inputs.__getitem__, reverse=True):
            is_text = requests[at].source is None and not own.graphs[0].has_encoder
            if not (is_text and inputs.get(longer, [])[: len(inputs[at])] == inputs[at]):
                longer = at
            served.setdefault(longer, []).append(at)
        # A recurrent model reads its weights anew at each position, which only many rows repay.
        is_recurrent = own.graphs[0].carries_state and not any(one.source for one in requests)
        chosen = {at: requests[at] for at in sorted(served)}
        for rows, states in _passes(own, compiled.state_rows, chosen, 8 if is_recurrent else 1):
            for row, members in enumerate(rows):
                start = 0
                for index in members:
                    end = start + len(inputs[index])
                    yield from ((at, [x[row, start:end] for x in states]) for at in served[index])
                    start = end


def _passes(
    run: Compiled, function: Callable[..., Any], requests: dict[int, Request], scale: float
) -> Iterator[tuple[list[list[int]], Any]]:
    """For each batch, the indices in each of its rows, and the function's result.

    A batch has `scale` times the usual rows. Many short texts are packed, to pad little.
    """
    require_positions(run.graphs, list(requests.values()))
    lengths, devices = {index: one.length for index, one in requests.items()}, run.mesh.size
    run = run.for_tokens(sum(len(one.source or ()) + len(one.tokens) for one in requests.values()))

    def result(rows: list[list[int]], batch_size: int, width: int, **static: Any) -> Any:
        batch = batch_of([[requests[at] for at in row] for row in rows], batch_size, width)
        return rows, run.fetch(function, batch, **static)

    short = [at for at, one in requests.items() if not one.source and one.length <= _PACKED_WIDTH]
    # A plugin that has only trained on text has never had to keep a row's sequences apart.
    packs = all(graph.packs_text for graph in run.graphs) and function is compiled.state_rows
    if packs and len({lengths[at] for at in short}) >= _FEWEST_TO_PACK:
        sizes = np.array([[lengths.pop(at), 0] for at in short])
        numbers, members = pack(sizes, np.array([_PACKED_WIDTH, 1])), dict[int, list[int]]()
        for index, number in zip(short, numbers.tolist(), strict=True):
            members.setdefault(number, []).append(index)
        count = run.batch_size // (16 if jax.default_backend() == "cpu" else 4)
        count = round_up(max(count, 1), devices)
        for rows in in_chunks(members.values(), count):
            yield result(rows, count, _PACKED_WIDTH, packed=True)
    for bucket in bucket_by_length(lengths, max(int(run.batch_size * scale), 1), devices):
        for part in bucket.batches():
            yield result([[at] for at in part.indices], part.batch_size, part.width)


def attention(run: Compiled, requests: Sequence[Request]) -> list[dict[str, np.ndarray]]:
    """For each request and each kind that the model has: (layers, heads, queries, keys).

    A layer that gives no weights, or has fewer heads than another, is filled up with zeros.
    """
    maps = {}
    for own, indices in run.groups(len(requests)):
        chosen = {at: requests[at] for at in indices}
        for rows, kinds in _passes(own, compiled.attend_rows, chosen, 1 / 8):
            for row, (index,) in enumerate(rows):
                maps[index] = {
                    kind: _stacked([x if x is None else x[row] for x in kinds[kind]], *size)
                    for kind, size in attention_sizes(run.graphs[0], requests[index]).items()
                    if jax.tree.leaves(kinds[kind])
                }
    return [maps[index] for index in range(len(requests))]


def attention_sizes(graph: GraphDefinition, request: Request) -> dict[str, tuple[int, int]]:
    """The queries and the keys of each kind of attention."""
    given, written = len(request.source or ()), len(request.tokens) - 1
    read = given + written if graph.reads_source_first else written
    return {"cross": (written, given), "encoder": (given, given), "decoder": (read, read)}


def attention_kinds(graph: GraphDefinition) -> list[str]:
    """Found from shapes alone."""
    batch = Batch.of(*[fill_rows([], 1, 2)] * 2)
    weights = jax.eval_shape(lambda p: compiled.attend_rows([graph.bind(p)], batch), graph.shapes)
    return [kind for kind, layers in weights.items() if jax.tree.leaves(layers)]


def _stacked(layers: Sequence[np.ndarray | None], queries: int, keys: int) -> np.ndarray:
    heads = max(len(layer) for layer in layers if layer is not None)
    stack = np.zeros((len(layers), heads, queries, keys), np.float32)
    for own, layer in zip(stack, layers, strict=True):
        if layer is not None:
            own[: len(layer)] = layer[:, :queries, :keys]
    return stack


def embed(run: Compiled, sources: Sequence[Sequence[int]]) -> np.ndarray:
    vectors: dict[int, np.ndarray] = {}
    for own, indices in run.groups(len(sources)):
        chosen = {at: Request(sources[at], [START], [END]) for at in indices}
        for rows, found in _passes(own, compiled.embed_rows, chosen, 1):
            vectors |= {index: vector for (index,), vector in zip(rows, found, strict=False)}
    return np.array([vectors[index] for index in range(len(sources))])
