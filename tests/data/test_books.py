import gzip
import textwrap

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from attnlab.data.batching import Cursor, StreamBatcher
from attnlab.data.corpora import open_corpus
from attnlab.data.hold_out import cut_off_end
from attnlab.data.pairs import Pair, joined
from attnlab.data.readers.books import paragraphs
from attnlab.errors import UserError
from tests.support import config_of, story

TEXT = ["CHAPTER I", *story(12)]
WRAPPED = "\n\n".join(textwrap.fill(paragraph, 70) for paragraph in TEXT)


def _paragraphs(corpus):
    data = config_of(model__encoder__kind="none", data__paragraphs=True).data
    return [row.target for row in open_corpus(corpus, data)]


@pytest.mark.parametrize("this", ["THIS", "THE"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_book_as_downloaded(tmp_path, this, pack):
    start, end = (f"*** {at} OF {this} PROJECT GUTENBERG EBOOK X ***" for at in ("START", "END"))
    book = f"\ufeffTitle: X\n\n{start}\n\n\n{WRAPPED}\n\nEnd of the Project Gutenberg EBook of X\n"
    book += f"\n{end}\n\nThe licence.\n"
    (path := tmp_path / "book.txt").write_bytes(pack(2 * book.replace("\n", "\r\n").encode()))
    assert _paragraphs(str(path)) == 2 * TEXT


@pytest.mark.parametrize(
    "lines",
    [
        TEXT,
        [f"This is sentence number {n} of a file that has one on each line." for n in range(30)],
        ["他走了很远的路" * (n % 9 + 6) + "。”" for n in range(30)],
        [
            "The lines of this poem are all about as long,",
            "and each of them ends at a comma or a stop;",
        ]
        * 3,
        ["A short verse,", "and one more", "", "in a stanza,", "and its end"],
    ],
)
def test_lines_that_are_not_wrapped_stay_apart(lines):
    assert paragraphs(lines) == list(filter(None, lines))


@pytest.mark.parametrize("name", ["a.txt,b.txt", "pairs.xlsx", "cmudict:train"])
def test_pairs_are_no_documents(name):
    with pytest.raises(UserError, match="A language model reads text files"):
        _paragraphs(name)


@given(st.lists(st.text("ab ", min_size=1).map(str.split).filter(bool), min_size=1), st.integers(1))
def test_cutting_loses_nothing_and_keeps_the_order(words, size):
    text = [" ".join(paragraph) for paragraph in words]
    before, end = (
        [row.target for row in x] for x in cut_off_end([Pair("", x) for x in text], size, True)
    )
    assert "".join(before + end).replace(" ", "") == "".join(text).replace(" ", "")
    assert len("\n".join(end)) <= 1.25 * size


@given(st.lists(st.text("ab \n", min_size=1), min_size=1), st.integers(1, 40))
def test_cutting_documents_keeps_every_character(documents, size):
    rows = [Pair("", text) for text in documents]
    before, end = cut_off_end(rows, size)
    assert list(joined(before + end)) == rows
    assert min(size, len("".join(documents))) - 1 <= sum(len(x.target) for x in end) <= 1.25 * size


def _batches(count, start=(0, 0), **options):
    batcher = StreamBatcher(np.arange(100), batch_tokens=12, window=4, seed=0, **options)
    return [one for one, _ in zip(batcher.batches(Cursor(*start)), range(count), strict=False)]


def test_streams_are_contiguous_and_cover_the_text():
    batches = [batch for batch, _ in _batches(9)]
    rows = np.hstack([batches[0].before[:, None], *(batch.target.tokens for batch in batches)])
    assert (np.diff(rows) % 100 == 1).all()
    assert set(rows.ravel()) == set(range(100))
    for batch in batches:
        assert ((batch.before + 1) % 100 == batch.target.tokens[:, 0]).all()
    assert [int(batch.continues.sum()) for batch in batches[:3]] == [0, 3, 3]


def test_streams_resume_and_split_over_hosts():
    *_, (_, cursor), (wanted, _) = _batches(11)
    parts = [_batches(1, cursor, row_multiple=4, host=host, hosts=2)[0][0] for host in (0, 1)]
    np.testing.assert_array_equal(np.vstack([p.target.tokens for p in parts])[:3], wanted.target[0])
    assert not parts[1].target.segments[1].any()
