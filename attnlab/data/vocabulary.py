"""The tokenizers of both sides."""

import dataclasses

from ml_collections import ConfigDict

from attnlab.data.pairs import Pair
from attnlab.data.tokenizers import Tokenizer, train_tokenizer


@dataclasses.dataclass(frozen=True)
class Vocabulary:
    source: Tokenizer
    target: Tokenizer  # the same object, if shared

    @classmethod
    def train(cls, pairs: list[Pair], data: ConfigDict) -> "Vocabulary":
        sources, targets = [pair.source for pair in pairs], [pair.target for pair in pairs]
        if data.shared_vocab:
            shared = train_tokenizer(data.source_tokenizer, sources + targets, data.vocab_size)
            return cls(shared, shared)
        return cls(
            train_tokenizer(data.source_tokenizer, sources, data.vocab_size),
            train_tokenizer(data.target_tokenizer, targets, data.vocab_size),
        )

    @property
    def shared(self) -> bool:
        return self.source is self.target

    @property
    def sizes(self) -> tuple[int | None, int]:
        """The source's size, or None if it is shared, and the target's."""
        return None if self.shared else self.source.size, self.target.size

    def same_as(self, other: "Vocabulary") -> bool:
        return all(
            ours.pieces(range(ours.size)) == theirs.pieces(range(theirs.size))
            for ours, theirs in ((self.source, other.source), (self.target, other.target))
        )
