"""What preparation found, for a person to check before training."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from attnlab.data.pairs import Continued, Pair

_NAMED = 5  # the summary lists the numbers of at most this many dropped pairs


@dataclasses.dataclass
class Summary:
    """Facts about the prepared data, in types that JSON can hold.

    A list of two has the source's value and then the target's.
    """

    max_length: int
    held_out: list[str]  # the splits that were taken from the training corpus
    examples: list[list[str]] = dataclasses.field(default_factory=list)
    # The number of pairs in each split.
    pairs: dict[str, int] = dataclasses.field(default_factory=dict)
    # The number of training pairs that were blank, or too long.
    dropped: dict[str, int] = dataclasses.field(default_factory=dict)
    first_dropped: dict[str, list[int]] = dataclasses.field(default_factory=dict)
    # Two counts for each split: its pairs whose source is in train, and those with the same target.
    overlap: dict[str, list[int]] = dataclasses.field(default_factory=dict)
    lengths: list[dict[str, float]] = dataclasses.field(default_factory=list)
    unknown: list[int] = dataclasses.field(default_factory=lambda: [0, 0])
    vocabulary: list[int] = dataclasses.field(default_factory=list)
    left_out: int = 0  # training rows that a dev or test set has too
    beyond_model: int = 0  # training pairs whose target is too long for the model to write

    # The rest is for documents. The first two give each split's size, and how it begins and ends.
    characters: dict[str, int] = dataclasses.field(default_factory=dict)
    edges: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    documents: int = 0  # the number of training documents
    left_out_passages: int = 0  # cut out of the documents in train, as dev or test has them
    # The characters in those passages and in the rows that `left_out` counts.
    left_out_characters: int = 0
    # The splits whose scores show only memorising, because the corpus repeats one passage.
    repeating: list[str] = dataclasses.field(default_factory=list)

    @property
    def corpus_kind(self) -> str:
        return "text" if self.characters else "pairs"

    @property
    def sequences(self) -> tuple[int, int]:
        """The number of source sequences and of target sequences on disk."""
        return 0 if self.characters else self.pairs["train"], self.pairs["train"]

    def add_text(self, split: str, row: Pair, paragraphs: bool) -> None:
        """Counts a piece of a document. Under `paragraphs`, its end counts as one character."""
        self.characters[split] = self.characters.get(split, 0) + len(row.target) + paragraphs
        self.edges.setdefault(split, [row.target[:40], ""])[1] = row.target[-40:]
        self.documents += split == "train" and not (paragraphs or isinstance(row, Continued))

    def drop(self, reason: str, number: int) -> None:
        """Counts a dropped training pair. `number` is its place in the corpus."""
        self.dropped[reason] = self.dropped.get(reason, 0) + 1
        if self.dropped[reason] <= _NAMED:
            self.first_dropped.setdefault(reason, []).append(number)

    def finish(
        self,
        lengths: Sequence[np.ndarray],
        splits: dict[str, list[Pair]],
        sizes: tuple[int | None, int],
    ) -> None:
        """Fills in the sizes of the splits and of the vocabulary, and the statistics of lengths.

        `lengths[side][n]` is the number of training sequences with n tokens.
        """
        total = int(lengths[1].sum())
        self.pairs = {"train": total} | {name: len(splits[name]) for name in sorted(splits)}
        self.vocabulary = [size for size in sizes if size]
        for counts in lengths:
            median, most, longest = np.searchsorted(
                counts.cumsum(), total * np.array([0.5, 0.99, 1])
            )
            tokens = int(counts @ np.arange(len(counts)))
            self.lengths.append(
                {"total": tokens, "median": int(median), "99%": int(most), "longest": int(longest)}
            )

    def lines(self) -> list[str]:
        lines = self._of_text() if self.characters else self._of_pairs()
        if self.left_out_characters:
            lines.append(
                f"Left out of train: {self.left_out:,} documents or paragraphs and "
                f"{self.left_out_passages:,} passages that dev or test has too, "
                f"{self.left_out_characters:,} characters in all."
            )
        elif self.left_out:
            rows = "documents or paragraphs" if self.characters else "pairs"
            lines.append(f"Left out of train: {self.left_out:,} {rows} that dev or test has too.")
        shared = ", shared" if len(self.vocabulary) == 1 and not self.characters else ""
        return [*lines, f"Vocabulary: {' and '.join(f'{n:,}' for n in self.vocabulary)}{shared}."]

    def _of_text(self) -> list[str]:
        lines = [
            f"{name.capitalize()}{' (held out)' if name in self.held_out else ''}: "
            f"{count:,} characters, "
            f"from {self.edges[name][0]!r} to {self.edges[name][1]!r}."
            for name, count in self.characters.items()
        ]
        tokens = self.lengths[1]["total"]
        token_size = f"of {self.characters['train'] / tokens:.1f} characters each"
        documents = f", in {self.documents:,} documents" if self.documents > 1 else ""
        return [*lines, f"Training tokens: {tokens:,}, {token_size}{documents}."]

    def _of_pairs(self) -> list[str]:
        lines = ["The first pairs, as read:"]
        lines += [f"  {source[:200]!r} -> {target[:200]!r}" for source, target in self.examples]
        splits = [
            f"{count:,} {name}" + (" (held out from train)" if name in self.held_out else "")
            for name, count in self.pairs.items()
        ]
        lines.append(f"Pairs: {', '.join(splits)}.")
        reasons = {
            "blank": "with a blank side",
            "long": f"over data.max_length={self.max_length} tokens",
        }
        for reason, count in self.dropped.items():
            numbers = ", ".join(map(str, self.first_dropped[reason]))
            if count > _NAMED:
                numbers += ", ..."
            lines.append(f"Dropped from train: {count:,} {reasons[reason]} (pair {numbers}).")
        if self.beyond_model:
            lines.append(
                f"Dropped from train: {self.beyond_model:,} more, whose target is longer than "
                f"the model can write for their source (see model.unfolding)."
            )
        elif not self.dropped:
            lines.append("Dropped from train: none.")
        for side, facts in zip(("Source", "Target"), self.lengths, strict=True):
            lines.append(
                f"{side} lengths in tokens: mean {facts['total'] / self.pairs['train']:.1f}, "
                f"median {facts['median']}, 99% up to {facts['99%']}, longest {facts['longest']}."
            )
        return lines

    def warnings(self, remedy: str) -> list[str]:
        """Lists what looks wrong. `remedy` is the advice for too many unknown tokens."""
        warnings = [
            f"{sources:,} of {self.pairs[name]:,} {name} sources also occur in train, {whole:,} "
            f"with the same target. If a source has several right targets, set data.lexicon=True, "
            f"which leaves all of its pairs out of train."
            for name, (sources, whole) in self.overlap.items()
            if sources
        ]
        if self.repeating:
            warnings.append(
                f"The corpus repeats one passage, so the scores on {' and '.join(self.repeating)} "
                f"show only how well that passage was memorised."
            )
        if self.left_out_characters > self.characters.get("train", 0):
            warnings.append(
                "Over half of the training text was left out, as dev or test has it too."
            )
        kept = self.pairs["train"] - self.beyond_model
        if (dropped := sum(self.dropped.values()) + self.beyond_model) > kept / 10:
            warnings.append(f"{dropped:,} training pairs were dropped, and {kept:,} kept.")
        for side, unknown, facts in zip(
            ("source", "target"), self.unknown, self.lengths, strict=True
        ):
            if unknown > facts["total"] / 100:
                warnings.append(
                    f"{unknown / facts['total']:.0%} of the {side} tokens are unknown to the "
                    f"vocabulary. {remedy}"
                )
        return warnings
