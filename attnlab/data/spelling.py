"""The cost of spelling out unknown tokens. Without it, a model would gain by knowing few words."""

from collections.abc import Sequence

import numpy as np

from attnlab.batch import UNKNOWN
from attnlab.data.tokenizers import Tokenizer

_EDGE = 256  # this code stands before and after a word's bytes


def spelling_bits(groups: Sequence[Sequence[str]], tokenizer: Tokenizer) -> np.ndarray:
    """The cost of each group of words, under a bigram model of the bytes in the vocabulary."""
    if not any(groups):
        return np.zeros(len(groups))
    counts = np.full((_EDGE + 1, _EDGE + 1), 0.05)
    np.add.at(counts, _bigrams(tokenizer.pieces(range(UNKNOWN + 1, tokenizer.size))), 1)
    bits = -np.log2(counts / counts.sum(axis=1, keepdims=True))
    return np.array([bits[_bigrams(words)].sum() for words in groups])


def _bigrams(words: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    codes = np.array([_EDGE, *(code for word in words for code in (*word.encode(), _EDGE))])
    return codes[:-1], codes[1:]
