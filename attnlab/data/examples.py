"""The examples of a test set, before and after a model has been scored on them."""

import dataclasses
from typing import NamedTuple


class Example(NamedTuple):
    """A source and its references, or a section of a document, which has no source."""

    source: str
    references: list[str]
    continues: bool = False  # whether it continues the document of the example before it


@dataclasses.dataclass(frozen=True)
class Item:
    """One example that was scored. A section of a document has no source and no output."""

    source: str
    references: list[str]
    output: str = ""
    log_prob: float | None = None  # the output's
    length: int = 0  # the number of tokens in the source, or in the section
    # The next three are sums over the references' tokens under teacher forcing, with loss weights.
    loss: float = 0.0  # in nats
    tokens: float = 0.0
    right_tokens: float = 0.0  # the tokens that were the model's first choice
    bits: float = 0.0  # a section's loss, plus the cost of spelling its unknown tokens
    cut: bool = False  # whether the output reached its length limit
    repeat_loss: float = 0.0  # the part of a section's `loss` that falls on far repeats
    repeat_tokens: float = 0.0  # the number of those
