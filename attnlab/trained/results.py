"""The objects that a model returns for a text."""

import dataclasses
from typing import NamedTuple


@dataclasses.dataclass(frozen=True)
class Scored:
    """A text and its natural log-probability. `tokens` has the end token, if that is scored."""

    text: str
    tokens: list[str]
    token_log_probs: list[float]
    log_prob: float


@dataclasses.dataclass(frozen=True)
class Likelihood(Scored):
    """The result of `Model.score`."""

    is_greedy: bool  # whether each token was the model's first choice


@dataclasses.dataclass(frozen=True)
class Hypothesis(Scored):
    """An output of search."""

    score: float  # log_prob, normalised by length
    finished: bool  # False if the output reached the length limit


class Tokenized(NamedTuple):
    """The result of `Model.tokenize`."""

    ids: list[int]
    tokens: list[str]
