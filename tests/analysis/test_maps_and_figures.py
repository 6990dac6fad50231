from xml.etree import ElementTree

import numpy as np
import pytest
from matplotlib import font_manager

from attnlab.analysis.maps import SentenceAttention, Side
from attnlab.reports.figures import head_grid, heat_map, render
from tests.support import IMPORTED, TRANSFORMER, TRANSFORMER_TEXT, model

HOSTILE = ["你好", "$x_$", "<script>", "\\frac{", "50%"]


def _uniform(tokens, layers=1, heads=1):
    side, count = Side(" ".join(tokens), tokens, list(range(len(tokens)))), len(tokens)
    return SentenceAttention(
        side, side, {"cross": np.full((layers, heads, count, count), 1 / count)}
    )


def test_alignment_sums_pieces_into_words_and_ignores_end_tokens():
    source = Side("ab c", ["▁a", "b", "▁c", "</s>"], [0, 0, 1, None])
    target = Side("x yz", ["▁x", "▁y", "z", "</s>"], [0, 1, 1, None])
    weights = [[0.3, 0.3, 0.4, 0], [0.1, 0, 0.05, 0.85], [0, 0.1, 0.4, 0.5], [1, 0, 0, 0]]
    assert (
        SentenceAttention(source, target, {"cross": np.array([[weights]])}).pharaoh() == "0-0 1-1"
    )


def test_entropy_in_bits():
    sentence = _uniform(list("abcd"), heads=2)
    sentence.weights["cross"][0, 1] = np.eye(4)
    assert sentence.entropy().tolist() == [[2, 0]]


@pytest.mark.parametrize("draw", [heat_map, head_grid])
def test_tokens_stay_text_in_a_figure(draw):
    svg = ElementTree.fromstring(render(draw(_uniform([*HOSTILE, "a\x01"], 2, 2), "cross"), "svg"))
    texts = {element.text for element in svg.iter("{http://www.w3.org/2000/svg}text")}
    assert {*HOSTILE, "a\\x01"} <= texts


@pytest.mark.parametrize("file_format", ["png", "pdf"])
def test_a_missing_font_is_named(monkeypatch, caplog, file_format):
    fonts = [font for font in font_manager.fontManager.ttflist if "DejaVu" in font.name]
    monkeypatch.setattr(font_manager.fontManager, "ttflist", fonts)
    render(heat_map(_uniform(HOSTILE[1:]), "cross"), file_format)
    assert "font has" not in caplog.text
    render(heat_map(_uniform(HOSTILE), "cross"), file_format)
    assert "No installed font has 你 好" in caplog.text
    assert "Noto Sans CJK" in caplog.text


@pytest.mark.parametrize(
    ("workdir", "texts", "changed_texts"),
    [
        (IMPORTED / "imported_gpt2", ["a b c d"], ["a b h d"]),
        (TRANSFORMER_TEXT, ["The cat"], ["The cot"]),
        (TRANSFORMER, ["a b c d", "d c b a"], ["a b c d", "d c h a"]),
        (IMPORTED / "decoder_only", ["a b c d", "d c b a"], ["a b c d", "d c h a"]),
    ],
    ids=["imported", "text", "pairs", "decoder_only"],
)
def test_a_row_has_the_label_of_the_token_that_its_query_reads(workdir, texts, changed_texts):
    """If one token changes, the first row whose weights change is the row with another label."""
    before, after = (model(workdir).attention(*given) for given in (texts, changed_texts))
    differences = np.abs(before.weights["decoder"] - after.weights["decoder"])
    first_changed_row = np.flatnonzero(differences.max(axis=(0, 1, 3)) > 1e-6)[0]
    labels = []
    for sentence in (before, after):
        axes = heat_map(sentence, "decoder").axes[0]
        assert "query" in axes.get_ylabel() and "key" in axes.get_xlabel()
        labels.append([label.get_text() for label in axes.get_yticklabels()])
        assert labels[-1] == [label.get_text() for label in axes.get_xticklabels()]
    assert np.flatnonzero(np.not_equal(*labels)).tolist() == [first_changed_row]


def test_the_mean_of_a_layer_with_fewer_heads_leaves_the_missing_ones_out():
    weights = np.full((2, 3, 2, 2), 0.5)
    weights[1, 2] = 0
    side = Side("a b", ["a", "b"], [])
    sentence = SentenceAttention(side, side, {"cross": weights})
    np.testing.assert_allclose(sentence.select("cross", 1), 0.5)
    assert heat_map(sentence, "cross", 1).axes[0].get_title() == "layer 1, mean of 2 heads"
