"""One pass over given tokens, for their scores, logits or attention weights.

Every function returns its results in the order of the requests.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree
from scipy import special

from attnlab.batch import END, START, UNKNOWN, Batch, fill_rows, in_chunks, power_of_2, round_up
from attnlab.data.batching import pack
from attnlab.inference import compiled
from attnlab.inference.compiled import Compiled
from attnlab.inference.continuous_batching import TokenHypothesis
from attnlab.inference.requests import Request, batch_of, bucket_by_length, require_positions
from attnlab.models.graph import GraphDefinition

OnProgress = Callable[[int], object]
States = list[np.ndarray]  # for each model of an ensemble: (positions, features)

_LOGITS_AT_ONCE = 2**24
_PACKED_WIDTH, _FEWEST_TO_PACK = 256, 8


class TokenScores(NamedTuple):
    log_probs: np.ndarray
    likeliest: np.ndarray  # whether each token was the model's first choice, and not <unk>


def score(
    model: Compiled, requests: Sequence[Request], on_progress: OnProgress | None = None
) -> list[TokenScores]:
    """Scores each continuation. The output layer runs only where such a token is predicted."""
    offsets = np.cumsum([0, *(len(request.continuation) for request in requests)])
    log_probs, likeliest = np.zeros(offsets[-1]), np.zeros(offsets[-1], bool)

    def predictions() -> Iterator[tuple[np.ndarray, ...]]:
        for index, states in _states(model, requests):
            _, prompt, continuation = requests[index]
            places = np.arange(*offsets[index : index + 2])
            predicting = (x[len(prompt) - 1 :][: len(continuation)] for x in states)
            yield places, np.array(continuation, np.int32), *predicting
            if on_progress:
                on_progress(1)

    for places, (tokens, *states) in _in_blocks(model, predictions(), offsets[-1]):
        block_scores = model.fetch(compiled.score_states, states, tokens)
        log_probs[places], likeliest[places] = (x[: len(places)] for x in block_scores)
        likeliest[places] &= tokens[: len(places)] != UNKNOWN  # <unk> is never the right word
    return [TokenScores(log_probs[a:b], likeliest[a:b]) for a, b in itertools.pairwise(offsets)]


def logits(model: Compiled, requests: Sequence[Request]) -> list[np.ndarray]:
    """Gives each request an array (positions, vocabulary). A request's last token is not read."""
    by_index = {index: project(model, states) for index, states in _states(model, requests)}
    return [by_index[index][: len(request.tokens) - 1] for index, request in enumerate(requests)]


def likeliest_labels(model: Compiled, sources: Sequence[Sequence[int]]) -> list[TokenHypothesis]:
    """Gives each token of each source its likeliest label."""
    hypotheses = []
    for label_logits in logits(model, [Request(ids, [START], [END] * len(ids)) for ids in sources]):
        log_probs = special.log_softmax(label_logits[:-1], axis=1)[:, UNKNOWN + 1 :]
        labels = [*(log_probs.argmax(axis=1) + UNKNOWN + 1).tolist(), END]
        label_log_probs = [*log_probs.max(axis=1).tolist(), 0.0]
        total = sum(label_log_probs)
        hypotheses.append(
            TokenHypothesis(labels, label_log_probs, total, total / len(labels), True)
        )
    return hypotheses


def project(model: Compiled, states: States, from_stream: bool = False) -> np.ndarray:
    """Applies the output layer to the states of one text."""
    count = len(states[0])
    blocks = _in_blocks(model, iter([(np.arange(count), *states)]), count)
    block_logits = [
        model.fetch(compiled.project_states, block, from_stream=from_stream) for _, block in blocks
    ]
    return np.concatenate(block_logits)[:count]


def _in_blocks(
    model: Compiled, parts: Iterator[tuple[np.ndarray, ...]], total: int
) -> Iterator[tuple[np.ndarray, list[np.ndarray]]]:
    """Regroups rows into blocks of one size, so that the output layer is compiled once.

    Each part is a tuple of arrays with the same number of rows. The first array says where each row
    belongs, and the others are padded to the block's size.
    """
    vocab = model.graphs[0].shapes["target_table"].shape[0]
    most = min(power_of_2(_LOGITS_AT_ONCE // vocab) // 2, 1024)
    size = round_up(
        16 if total <= 32 else min(most, 128) if total <= 256 else most, model.mesh.size
    )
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


def _states(model: Compiled, requests: Sequence[Request]) -> Iterator[tuple[int, States]]:
    """Yields each request's index with the vectors that the output layer reads for it.

    If one text is the start of another, only the longer one is run. So the answers to a question
    share one pass if each is a single token.
    """
    graph = model.graphs[0]
    # A recurrent model reads its weights anew at each position, which only many rows repay.
    row_factor = 8 if graph.carries_state and not any(x.source for x in requests) else 1
    for intervened, indices in model.by_intervention(len(requests)):
        inputs = {i: requests[i].tokens[:-1] for i in indices if requests[i].continuation}
        served_by: dict[int, list[int]] = {}  # a request that is run -> those that it answers
        longer = -1
        for index in sorted(inputs, key=inputs.__getitem__, reverse=True):
            can_share = requests[index].source is None and not graph.has_encoder
            if not (can_share and inputs.get(longer, [])[: len(inputs[index])] == inputs[index]):
                longer = index
            served_by.setdefault(longer, []).append(index)
        to_run = {index: requests[index] for index in sorted(served_by)}
        for rows, states in _passes(intervened, compiled.state_rows, to_run, row_factor):
            for row, members in enumerate(rows):
                start = 0
                for index in members:
                    end = start + len(inputs[index])
                    for served in served_by[index]:
                        yield served, [x[row, start:end] for x in states]
                    start = end


def _passes(
    model: Compiled, function: Callable, requests: dict[int, Request], row_factor: float
) -> Iterator[tuple[list[list[int]], PyTree]]:
    """Runs the requests in batches. Yields the indices in each row, and the function's result.

    A batch has `row_factor` times the usual rows. Many short texts are packed, to pad little.
    """
    require_positions(model.graphs, list(requests.values()))
    lengths = {index: request.length for index, request in requests.items()}
    devices = model.mesh.size

    def run(rows: list[list[int]], batch_size: int, width: int, **static: bool) -> PyTree:
        batch = batch_of([[requests[index] for index in row] for row in rows], batch_size, width)
        return model.fetch(function, batch, **static)

    short = [i for i, request in requests.items() if not request.source]
    short = [index for index in short if lengths[index] <= _PACKED_WIDTH]
    # A plugin that has only trained on text has never had to keep a row's sequences apart.
    packs = all(graph.packs_text for graph in model.graphs) and function is compiled.state_rows
    if packs and len({lengths[index] for index in short}) >= _FEWEST_TO_PACK:
        sizes = np.array([[lengths.pop(index), 0] for index in short])
        members: dict[int, list[int]] = {}
        for index, row in zip(short, pack(sizes, np.array([_PACKED_WIDTH, 1])), strict=True):
            members.setdefault(int(row), []).append(index)
        row_count = model.batch_size // (16 if jax.default_backend() == "cpu" else 4)
        row_count = round_up(max(row_count, 1), devices)
        for rows in in_chunks(members.values(), row_count):
            yield rows, run(rows, row_count, _PACKED_WIDTH, packed=True)
    for bucket in bucket_by_length(lengths, max(int(model.batch_size * row_factor), 1), devices):
        for indices, batch_size, width in bucket.batches():
            rows = [[index] for index in indices]
            yield rows, run(rows, batch_size, width)


def attention(model: Compiled, requests: Sequence[Request]) -> list[dict[str, np.ndarray]]:
    """Gives each request an array (layers, heads, queries, keys) for each kind of attention.

    A layer that gives no weights, or has fewer heads than another, is filled up with zeros.
    """
    maps = {}
    for intervened, indices in model.by_intervention(len(requests)):
        chosen = {i: requests[i] for i in indices}
        for rows, kinds in _passes(intervened, compiled.attend_rows, chosen, 1 / 8):
            for row, (index,) in enumerate(rows):
                maps[index] = {
                    kind: _stacked([x if x is None else x[row] for x in kinds[kind]], *size)
                    for kind, size in attention_sizes(model.graphs[0], requests[index]).items()
                    if jax.tree.leaves(kinds[kind])
                }
    return [maps[index] for index in range(len(requests))]


def attention_sizes(graph: GraphDefinition, request: Request) -> dict[str, tuple[int, int]]:
    """Counts the queries and the keys of each kind of attention."""
    given, written = len(request.source or ()), len(request.tokens) - 1
    read = given + written if graph.reads_source_first else written
    return {"cross": (written, given), "encoder": (given, given), "decoder": (read, read)}


def attention_kinds(graph: GraphDefinition) -> list[str]:
    """Lists the kinds of attention that give weights. It traces the model on shapes alone."""
    batch = Batch.of(*[fill_rows([], 1, 2)] * 2)
    weights = jax.eval_shape(lambda p: compiled.attend_rows([graph.bind(p)], batch), graph.shapes)
    return [kind for kind, layers in weights.items() if jax.tree.leaves(layers)]


def _stacked(layers: Sequence[np.ndarray | None], queries: int, keys: int) -> np.ndarray:
    heads = max(len(layer) for layer in layers if layer is not None)
    stack = np.zeros((len(layers), heads, queries, keys), np.float32)
    for stacked_layer, layer in zip(stack, layers, strict=True):
        if layer is not None:
            stacked_layer[: len(layer)] = layer[:, :queries, :keys]
    return stack


def embed(model: Compiled, sources: Sequence[Sequence[int]]) -> np.ndarray:
    vectors: dict[int, np.ndarray] = {}
    for intervened, indices in model.by_intervention(len(sources)):
        chosen = {i: Request(sources[i], [START], [END]) for i in indices}
        for rows, summaries in _passes(intervened, compiled.embed_rows, chosen, 1):
            vectors |= {index: vector for (index,), vector in zip(rows, summaries, strict=False)}
    return np.array([vectors[index] for index in range(len(sources))])
