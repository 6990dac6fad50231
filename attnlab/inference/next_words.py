"""The likeliest next words, from a model that predicts characters, pieces or words."""

import collections
import heapq
import math
import unicodedata
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from attnlab.batch import PAD, UNKNOWN, fill_rows, power_of_2
from attnlab.data.tokenizers import Tokenizer
from attnlab.inference import compiled
from attnlab.inference.compiled import Compiled

MOST_TOKENS = 24  # the most tokens that a word may have
_FEWEST_ROWS = 64
_NEGLIGIBLE = 1e-4  # stopping early may lower a probability by at most this share of it
_CONTEXT = 8  # this many of the prompt's last tokens always hold its last character
_PART_OF_A_CHARACTER = "\ufffd"  # what the first bytes of one decode to


class NextWord(NamedTuple):
    word: str  # letters and digits, or one other character: a mark, or a line break
    probability: float


def _in_word(character: str) -> bool:
    return unicodedata.category(character)[0] in "LNM" or character == _PART_OF_A_CHARACTER


def _first_word(text: str) -> tuple[str, bool]:
    """Returns the text's first word, and whether something follows it, so that it is complete."""
    text = text.lstrip(" ")
    end = next((at for at, character in enumerate(text) if not _in_word(character)), None)
    return (text, False) if end is None else (text[: max(end, 1)], True)


def next_words(
    model: Compiled,
    prompt: Sequence[int],
    tokenizer: Tokenizer,
    count: int,
    window: int | None = None,
) -> list[NextWord]:
    """p(word) = the sum over its spellings of p(its tokens, and then one that is no part of it)

    A beam search finds the spellings, so the sums are lower bounds. What would only lengthen the
    prompt's last word is left out. A model with a `window` reads only as much of the prompt as
    leaves room for a word.
    """
    size, text_after = tokenizer.size, partial(tokenizer.continuation, prompt[-_CONTEXT:])
    ends_in_word = any(map(_in_word, tokenizer.continuation([], prompt[-_CONTEXT:])[-1:]))
    # A token that starts a word shows its space only after another token.
    surfaces = [tokenizer.continuation([size - 1], [token]) for token in range(size)]
    breaks = np.array([bool(text) and not _in_word(text[0]) for text in surfaces])
    rows = max(_FEWEST_ROWS, 1 << (2 * count).bit_length())
    steps = min(MOST_TOKENS, 3 * window // 4) if window else MOST_TOKENS
    context = prompt[-(window - steps + 1) :] if window else prompt
    width = max(power_of_2(len(context) + steps), 64)
    width = min(width, window or width)
    text = fill_rows([[context[:-1]]], 1, width)
    states = model(compiled.prefill_copies, text, capacity=width, copies=rows)
    probabilities: dict[str, float] = collections.defaultdict(float)
    beam: list[tuple[int, list[int], str, float]] = [(0, [], "", 0.0)]  # parent, ids, word, log p
    for _ in range(steps):
        parents, tokens = np.zeros((2, rows), np.int32)
        parents[: len(beam)] = [parent for parent, *_ in beam]
        tokens[: len(beam)] = [(ids or prompt)[-1] for _, ids, *_ in beam]
        log_probs, states = model(compiled.step_from, states, parents, tokens)
        totals = np.asarray(log_probs)[: len(beam)] + np.array(
            [[hypothesis[-1]] for hypothesis in beam]
        )
        totals[:, [PAD, UNKNOWN]] = -np.inf
        for row_totals, (_, ids, word, _) in zip(totals, beam, strict=True):
            if word:
                probabilities[word] += float(np.exp(row_totals[breaks]).sum())
                row_totals[breaks] = -np.inf
            elif ends_in_word and not ids:
                row_totals[~breaks] = -np.inf
        before, beam = beam, []
        for index in np.argsort(-totals, axis=None)[: 8 * rows].tolist():
            parent, token = divmod(index, size)
            ids, total = [*before[parent][1], token], float(totals[parent, token])
            word, is_complete = _first_word(text_after(ids))
            if is_complete:
                probabilities[word] += math.exp(total)
            elif len(beam) < rows and total > -np.inf:
                beam.append((parent, ids, word, total))
        known = [p for word, p in probabilities.items() if _PART_OF_A_CHARACTER not in word]
        least = min(heapq.nlargest(count, known), default=0) if len(known) >= count else 0
        if sum(math.exp(total) for *_, total in beam) <= _NEGLIGIBLE * least:
            break
    ranked = sorted(probabilities.items(), key=lambda item: -item[1])
    return [NextWord(w, p) for w, p in ranked if p and _PART_OF_A_CHARACTER not in w][:count]
