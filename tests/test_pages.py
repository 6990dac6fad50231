"""The viewer and the report, in headless Chromium."""

import os
import shutil

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

import attnlab
from attnlab.analysis.maps import SentenceAttention, Side
from attnlab.reports.viewer import Viewables, viewer_page
from tests.support import tiny_config

MARKUP = '</script><img src="http://127.0.0.1:9/x" onerror="document.title=1"><!-- & {{ 7*7 }}'
CELL = 22


def _sentence(text, seed):
    random, tokens = np.random.default_rng(seed), text.split()
    sizes = {"cross": (3, 2, 2), "encoder": (1, 2, len(tokens))}
    weights = {kind: random.dirichlet(np.ones(len(tokens)), size) for kind, size in sizes.items()}
    return SentenceAttention(Side(text, tokens, []), Side("x y", ["x", "y"], []), weights)


SENTENCES = [_sentence("one two three", 0), _sentence(MARKUP, 1)]


@pytest.fixture(scope="module")
def browser():
    names = (os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome")
    path = next(filter(None, map(shutil.which, names)), None)
    if path is None:
        pytest.skip("Chromium is not on PATH, nor named by $CHROMIUM.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-quic"])


@pytest.fixture
def show(browser, tmp_path):
    """Opens a page, which must ask for no other file and report no error."""
    page, requests, errors = browser.new_page(), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: errors.append(message.text))
    path = tmp_path / "page.html"

    def open_page(content):
        path.write_text(content, encoding="utf-8")
        page.goto(path.as_uri())
        return page

    yield open_page
    page.close()
    assert [url for url in requests if not url.startswith("data:")] == [path.as_uri()]
    assert not errors


def _hover(page, query, key):
    page.locator("#picture canvas").hover(
        position={"x": CELL * (key + 0.5), "y": CELL * (query + 0.5)}
    )
    return float(page.locator("#readout").inner_text().rpartition(": ")[2])


def test_choose_a_head_hover_and_read_the_weight(show):
    page, weights = show(viewer_page(SENTENCES)), SENTENCES[0].weights
    assert _hover(page, 1, 0) == pytest.approx(weights["cross"][1, :, 1, 0].mean(), abs=6e-4)
    page.select_option("#layer", "2")
    page.select_option("#head", "1")
    assert _hover(page, 1, 2) == pytest.approx(weights["cross"][2, 1, 1, 2], abs=6e-4)
    expect(page.locator("#readout")).to_contain_text("y → three")

    expect(page.locator("#overview button")).to_have_count(6)
    page.get_by_title("layer 0, head 0").click()
    assert _hover(page, 0, 1) == pytest.approx(weights["cross"][0, 0, 0, 1], abs=6e-4)
    page.select_option("#kind", "encoder")
    assert _hover(page, 2, 1) == pytest.approx(weights["encoder"][0, 0, 2, 1], abs=6e-4)


def test_linked_words(show):
    page, weights = show(viewer_page(SENTENCES)), SENTENCES[0].select("cross")
    page.select_option("#view", "links")
    expect(page.locator("#picture line")).to_have_count(6)
    page.locator("#picture .token", has_text="y").hover()
    expect(page.locator("#picture line")).to_have_count(3)
    strongest = SENTENCES[0].source.tokens[weights[1].argmax()]
    expect(page.locator("#readout")).to_contain_text(f"y → {strongest}: {weights[1].max():.3f}")


@pytest.mark.parametrize("in_notebook", [False, True])
def test_markup_stays_text(show, in_notebook):
    content = viewer_page(SENTENCES[1:])
    assert "<" not in content.partition('application/json">')[2].partition("</script>\n<script>")[0]
    page = (
        show(Viewables(SENTENCES)[1]._repr_html_()).frame_locator("iframe")
        if in_notebook
        else show(content)
    )
    expect(page.locator("#source")).to_have_text(MARKUP)
    expect(page.locator(".columns .token")).to_have_text(MARKUP.split())
    expect(page.locator("img")).to_have_count(0)


def test_choose_a_sentence(show):
    page = show(viewer_page(SENTENCES))
    page.select_option("#sentence", "1")
    assert _hover(page, 0, 4) == pytest.approx(SENTENCES[1].select("cross")[0, 4], abs=6e-4)


def test_the_report_stands_alone(show, tmp_path):
    (corpus := tmp_path / "a.tsv").write_text(
        "".join(f"{MARKUP} {n}\t$x_$ {n}\n" for n in range(20))
    )
    results = attnlab.train(tiny_config(corpus, train__steps=2), tmp_path / "run")
    page = show((tmp_path / "run/report.html").read_text())
    expect(page.locator(".samples td").first).to_contain_text(MARKUP)
    expect(page.locator(".worst tr")).to_have_count(3)
    expect(page.locator("body")).to_contain_text(f"{results['perplexity']:.2f}")
    widths = page.locator("img").evaluate_all("images => images.map(image => image.naturalWidth)")
    assert (
        len(widths) == 4
    )  # the curves, the score by length, and a map for each of the two dev pairs
    assert min(widths) > 100


def _language_model_page(weights, tokens):
    side = Side(" ".join(tokens), tokens, [])
    return viewer_page([SentenceAttention(Side("", [], []), side, {"decoder": weights})])


def test_heads_are_sorted_by_a_score_and_weights_keep_their_sign(show):
    weights = np.array([[np.eye(7, k=-1), -2.5 * np.eye(7)], [np.eye(7, k=-2), np.eye(7, k=-3)]])
    page = show(_language_model_page(weights, [*"abcabc", "</s>"]))
    for score, best in (
        ("induction", "1.0"),
        ("duplicate_token", "1.1"),
        ("previous_token", "0.0"),
    ):
        page.select_option("#order", score)
        expect(page.locator("#overview button").first).to_have_text(f"{best}: 1.00")
    page.get_by_title("layer 0, head 1").click()
    assert _hover(page, 3, 3) == -2.5
    expect(page.locator("#omitted")).to_be_hidden()


def test_a_page_that_would_be_large_keeps_the_largest_weights_and_says_so(show, monkeypatch):
    monkeypatch.setattr("attnlab.reports.viewer._MOST_WEIGHTS", 9)
    page = show(_language_model_page(np.tile([0.1, 0.4, 0.2, 0.3], (1, 1, 4, 1)), [*"abcd"]))
    expect(page.locator("#omitted")).to_contain_text("2 largest weights, which are 70.0%")
    assert [_hover(page, 2, key) for key in range(4)] == [0, 0.4, 0, 0.3]


def test_a_previous_token_head_points_at_the_previous_token(show):
    tokens = ["a", "drink", "to", "</s>"]
    page = show(_language_model_page(np.eye(4, k=-1)[None, None], tokens))
    assert _hover(page, 3, 2) == 1
    expect(page.locator("#readout")).to_contain_text("to → drink")
    for view in ("map", "links"):
        page.select_option("#view", view)
        expect(page.locator(".rows .token")).to_have_text(["<s>", *tokens[:-1]])
        expect(page.locator(".query-axis")).to_contain_text("query")
        expect(page.locator(".key-axis")).to_contain_text("key")


def test_the_menus_name_the_head_that_is_drawn_after_going_back(browser, tmp_path):
    (tmp_path / "viewer.html").write_text(viewer_page(SENTENCES), encoding="utf-8")
    (tmp_path / "other.html").write_text("another page")
    with browser.new_page() as page:
        page.goto((tmp_path / "viewer.html").as_uri())
        for menu, value in (("#sentence", "1"), ("#layer", "2"), ("#head", "1")):
            page.select_option(menu, value)
        page.goto((tmp_path / "other.html").as_uri())
        page.go_back()
        shown_weight = _hover(page, 1, 2)
        sentence, layer, head = (page.input_value(f"#{x}") for x in ("sentence", "layer", "head"))
    head = None if head == "mean" else int(head)
    weights = SENTENCES[int(sentence)].select("cross", int(layer), head)
    assert shown_weight == pytest.approx(weights[1, 2], abs=6e-4)
