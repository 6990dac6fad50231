"""One HTML page that shows every layer and head, and needs no other file."""

import base64
import bisect
import html
import math
from collections.abc import Mapping, Sequence

import jinja2
import numpy as np

from attnlab.analysis.maps import AXIS_NAMES, SentenceAttention

Scores = Mapping[str, Mapping[str, np.ndarray]]  # by kind and name: (layers, heads)
_MOST_WEIGHTS = 4_500_000  # this many weights make a page of about 25 MB


def viewer_page(
    sentences: Sequence[SentenceAttention], scores: Scores | None = None, picture: str = ""
) -> str:
    """Makes the page. Heads can be sorted by their `scores`, by default those on each sentence.

    `picture` is the address of an image to show first.
    """
    shapes = [weights.shape for sentence in sentences for weights in sentence.weights.values()]
    longest = max((shape[-1] for shape in shapes), default=1)

    def size(kept: int) -> int:
        return sum(math.prod(shape[:-1]) * min(shape[-1], kept) for shape in shapes)

    kept = max(bisect.bisect_right(range(1, longest + 1), _MOST_WEIGHTS, key=size), 1)
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__), autoescape=True)
    data = [_data(sentence, kept, scores or {}) for sentence in sentences]
    name = sentences[0].model_name if sentences else ""
    title = f"Attention in {name}" if name else "Attention"
    template = environment.get_template("viewer.html")
    return template.render(sentences=data, picture=picture, title=title)


def _frame(sentences: Sequence[SentenceAttention]) -> str:
    """Wraps the page in a frame for a notebook, which keeps their styles and scripts apart."""
    return (
        f'<iframe sandbox="allow-scripts allow-downloads" '
        f'style="width: 100%; height: 720px; border: 0" '
        f'title="Attention viewer" srcdoc="{html.escape(viewer_page(sentences))}"></iframe>'
    )


class Viewable(SentenceAttention):
    """Attention that a notebook shows in the viewer."""

    def _repr_html_(self) -> str:
        return _frame([self])


class Viewables(list[Viewable]):
    """Several sentences, which a notebook shows in one viewer."""

    def __init__(self, sentences: Sequence[SentenceAttention]) -> None:
        super().__init__(Viewable(**vars(sentence)) for sentence in sentences)

    def _repr_html_(self) -> str:
        return _frame(self)


def _data(sentence: SentenceAttention, kept: int, given: Scores) -> dict[str, object]:
    """Encodes a sentence for the page's script. Each query keeps its `kept` largest weights."""
    kinds = []
    for kind, weights in sentence.weights.items():
        queries, keys = sentence.labels(kind)
        weights = np.nan_to_num(weights)
        places = np.argsort(-np.abs(weights), axis=-1)[..., :kept]
        largest = np.take_along_axis(weights, places, axis=-1)
        # 16 bits keep more digits than the page shows, at a quarter of the size of decimals.
        top = (
            max(float(np.abs(largest).max()), 1e-9)
            if largest.min() < 0
            else max(float(largest.max()), 1)
        )
        coded = np.stack([places, np.rint(largest / top * 32767)], axis=-1).astype("<i2")
        scores = given.get(kind) or {
            "entropy": sentence.entropy(kind),
            **sentence.pattern_scores(kind),
        }
        kinds.append(
            {
                "name": kind,
                "queries": queries,
                "keys": keys,
                "axes": AXIS_NAMES[kind],
                "layer": sentence.default_layer(kind),
                "heads": weights.shape[1],
                "headsByLayer": sentence.head_counts(kind),
                "scores": {
                    name: np.ma.masked_invalid(x.round(3)).tolist() for name, x in scores.items()
                },
                "kept": places.shape[-1],
                "share": float(np.abs(largest).sum() / max(np.abs(weights).sum(), 1e-30)),
                "top": top,
                "isSigned": bool(largest.min() < 0),
                "start": sentence.start_position(kind),
                "layers": [base64.b64encode(layer.tobytes()).decode() for layer in coded],
            }
        )
    return {"source": sentence.source.text, "target": sentence.target.text, "kinds": kinds}
