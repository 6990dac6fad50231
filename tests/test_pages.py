"""The viewer and the report, in headless Chromium."""

import os
import shutil
from xml.etree import ElementTree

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
    assert len(widths) == 6  # three curves, the score by length, and a map for two dev pairs
    assert min(widths) > 100
    expect(page.locator("body")).to_contain_text("includes dropout and label smoothing")
    page.emulate_media(color_scheme="dark")
    page.set_viewport_size({"width": 390, "height": 800})
    assert _is_dark(page)
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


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


def _names_page():
    """Every head rests on the start token. In 1.0 "to" also sees Mary, and in 0.1 John."""
    weights = np.zeros((2, 2, 4, 4))
    weights[..., 0] = 1
    weights[1, 0, 3], weights[0, 1, 3] = [0.6, 0, 0.4, 0], [0.7, 0.2, 0.1, 0]
    side = Side("John Mary to", ["John", "Mary", "to", "</s>"], [])
    sentence = SentenceAttention(Side("", [], []), side, {"decoder": weights}, model_name=MARKUP)
    return viewer_page([sentence])


def _ranking(page):
    return [" ".join(x.split()) for x in page.locator("#overview button").all_inner_texts()[:2]]


def test_a_token_or_a_cell_ranks_the_heads(show):
    page = show(_names_page())
    expect(page.locator("h1")).to_have_text(f"Attention in {MARKUP}")
    page.locator(".rows .token", has_text="to").click()
    assert _ranking(page) == ["1.0: 0.40 Mary", "0.1: 0.20 John"]
    page.locator(".columns .token", has_text="John").click()
    assert _ranking(page)[0] == "0.1: 0.20"
    page.locator(".rows .token", has_text="to").click()  # this leaves only the key
    assert _ranking(page)[0] == "0.1: 0.20 to"
    page.locator("#cells").click(position={"x": CELL * 2.5, "y": CELL * 3.5})
    assert _ranking(page) == ["1.0: 0.40", "0.1: 0.10"]
    page.locator("#overview button").first.click()
    assert _hover(page, 3, 2) == 0.4


def test_the_scale_can_leave_the_start_token_out(show):
    def opacity():
        return page.evaluate("cells.getContext('2d').getImageData(2, 3, 1, 1).data[3]") / 255

    page = show(_names_page())
    page.get_by_title("layer 1, head 0").click()
    assert (page.inner_text("#most"), opacity()) == ("1", pytest.approx(0.4, abs=0.01))
    page.check("#without-start")
    assert (page.inner_text("#most"), opacity()) == ("0.4", 1)


def test_the_keyboard_reads_weights_and_keeps_its_focus(show):
    page = show(_names_page())
    page.get_by_title("layer 1, head 0").press("Enter")
    expect(page.get_by_title("layer 1, head 0")).to_be_focused()
    for key in ["ArrowDown"] * 5 + ["ArrowRight"] * 2:
        page.locator("#cells").press(key)
    expect(page.locator("#readout")).to_have_text("to → Mary: 0.400")
    page.keyboard.press("Enter")
    assert _ranking(page) == ["1.0: 0.40", "0.1: 0.10"]
    page.keyboard.press("ArrowLeft")
    expect(page.locator("#readout")).to_have_text("to → John: 0.000")


@pytest.mark.parametrize("view", ["map", "links"])
def test_a_view_is_saved_as_a_labelled_svg(browser, tmp_path, view):
    (path := tmp_path / "viewer.html").write_text(
        _names_page().replace("John", "J\\u0001"), "utf-8"
    )
    with browser.new_page() as page:
        page.goto(f"{path.as_uri()}#layer=1&head=0&view={view}")
        with page.expect_download() as saving:
            page.click("#save")
        svg = ElementTree.parse(saving.value.path())
    texts = [text.text for text in svg.iterfind(".//{*}text")]
    assert f"Attention in {MARKUP}: decoder, layer 1, head 0" in texts
    assert texts.count("Mary") == 2
    assert {"query: token that attends", "key: token attended to"} <= {*texts}
    drawn = svg.find("{*}g").iterfind("*[@opacity]")
    opacities = sorted(float(shape.get("opacity")) for shape in drawn)
    assert opacities == pytest.approx([0.4, 0.6, 1, 1, 1], abs=1e-3)


def test_the_address_holds_the_view(browser, tmp_path):
    (path := tmp_path / "viewer.html").write_text(viewer_page(SENTENCES), encoding="utf-8")
    (tmp_path / "other.html").write_text("another page")
    chosen, before = (SENTENCES[1].select("cross", 2, head)[1, 2] for head in (1, None))
    with browser.new_page() as page:
        page.goto(
            f"{path.as_uri()}#layer=99&query=-1&kind=nothing"
        )  # what it cannot mean is dropped
        for menu, value in (("#sentence", "1"), ("#layer", "2"), ("#head", "1")):
            page.select_option(menu, value)
        page.reload()
        assert _hover(page, 1, 2) == pytest.approx(chosen, abs=6e-4)
        page.goto((tmp_path / "other.html").as_uri())
        page.go_back()
        assert _hover(page, 1, 2) == pytest.approx(chosen, abs=6e-4)
        page.go_back()
        expect(page.locator("#head")).to_have_value("mean")
        assert _hover(page, 1, 2) == pytest.approx(before, abs=6e-4)


@pytest.mark.parametrize(("layers", "heads"), [(6, 12), (12, 12), (30, 9)])
def test_the_map_and_all_heads_fit_on_a_laptop(show, layers, heads):
    weights = np.random.default_rng(0).dirichlet(np.ones(24), (layers, heads, 24))
    page = show(_language_model_page(weights, ["word"] * 24))
    page.set_viewport_size({"width": 1366, "height": 768})
    for whole in (page.locator("#cells"), page.locator("#overview button").last):
        expect(whole).to_be_in_viewport(ratio=1)


def _is_dark(page):
    red = page.evaluate("getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0]")
    return int(red) < 64


def test_the_viewer_follows_dark_mode_and_fits_a_phone(show):
    page = show(viewer_page(SENTENCES[1:]))
    assert not _is_dark(page)
    page.emulate_media(color_scheme="dark")
    page.set_viewport_size({"width": 390, "height": 800})
    assert _is_dark(page)
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
