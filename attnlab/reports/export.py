"""Writes attention weights to a file, in the format that the file's name asks for."""

import io
import os
from collections.abc import Sequence

import numpy as np

from attnlab.analysis.maps import SentenceAttention
from attnlab.errors import UserError
from attnlab.reports import figures
from attnlab.reports.viewer import viewer_page
from attnlab.runtime.storage import locate, write_atomically

_FIGURES = ("png", "svg", "pdf")
_MOST_WEIGHTS = {"html": 200_000_000, "npz": 500_000_000}  # all are held in memory, at 4 bytes each


class Export:
    """Collects sentences for one file. A figure takes the first that is not blank."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        kind: str | None = None,
        layer: int | None = None,
        head: int | None = None,
        all_heads: bool = False,
    ) -> None:
        self.path = locate(path)
        self._format = self.path.suffix.lower().removeprefix(".")
        if self._format not in (*_FIGURES, *_MOST_WEIGHTS):
            raise UserError(
                f"Cannot write {path}. Its name must end in .html, .png, .svg, .pdf or .npz."
            )
        self._kind, self._view, self._all_heads = kind, (layer, head), all_heads
        self._sentences: list[SentenceAttention] = []
        self._weights = 0

    @property
    def full(self) -> bool:
        """Whether the file can take no more sentences, as a figure that has its one."""
        return self._format in _FIGURES and any(sentence.text for sentence in self._sentences)

    def add(self, sentence: SentenceAttention) -> None:
        if self._format in _FIGURES:
            self._sentences = self._sentences if self.full else [sentence]
            return
        self._weights += sum(weights.size for weights in sentence.weights.values())
        if self._weights > _MOST_WEIGHTS[self._format]:
            raise UserError(
                f"{self.path} can hold {_MOST_WEIGHTS[self._format]:,} weights, which is the first "
                f"{len(self._sentences):,} of these lines. Give fewer, or shorter ones."
            )
        self._sentences.append(sentence)

    def write(self) -> None:
        write_atomically(self.path, self._content())

    def _content(self) -> str | bytes:
        if self._format == "html":
            return viewer_page(self._sentences)
        if self._format == "npz":
            return _arrays(self._sentences)
        (sentence,) = self._sentences
        kind = self._kind or sentence.first_kind
        if self._all_heads:
            return figures.render(figures.head_grid(sentence, kind), self._format)
        return figures.render(figures.heat_map(sentence, kind, *self._view), self._format)


def _arrays(sentences: Sequence[SentenceAttention]) -> bytes:
    """Packs cross_i, encoder_i, decoder_i and their tokens for each sentence i, counted from 0."""
    arrays: dict[str, np.ndarray] = {
        "sources": np.array([sentence.source.text for sentence in sentences]),
        "targets": np.array([sentence.target.text for sentence in sentences]),
    }
    for index, sentence in enumerate(sentences):
        arrays[f"source_tokens_{index}"] = np.array(sentence.source.tokens)
        arrays[f"target_tokens_{index}"] = np.array(sentence.target.tokens)
        if "decoder" in sentence.weights:
            arrays[f"decoder_tokens_{index}"] = np.array(sentence.labels("decoder")[0])
        arrays |= {f"{kind}_{index}": weights for kind, weights in sentence.weights.items()}
    content = io.BytesIO()
    np.savez_compressed(content, allow_pickle=False, **arrays)
    return content.getvalue()
