"""The fast search for scored text, against a plain search of every substring."""

import random
import tracemalloc

import pytest

from attnlab.data import overlap
from attnlab.data.overlap import LONG_LINE, LONG_PASSAGE, LeftOut, ScoredText, compact
from attnlab.data.pairs import Continued, Pair, joined


def _prose(draw, words):
    def word():
        return "".join(draw.choices("abcdefghijklmnopqrstuvwxyzéя猫", k=draw.randint(1, 7)))

    return "".join(word() + draw.choice(" " * 11 + "\n") for _ in range(words))


def _remaining(rows, scored_texts, paragraphs=False):
    left_out = LeftOut()
    index = ScoredText(scored_texts, scored_texts, paragraphs)
    return list(index.removed_from(rows, left_out)), left_out


@pytest.mark.parametrize("seed", range(25))
def test_no_long_passage_or_line_remains_and_all_other_text_does(seed, monkeypatch):
    draw = random.Random(seed)
    monkeypatch.setattr(overlap, "_BATCH_CHARACTERS", draw.choice([1, 100, 1000, 10**6]))
    scored = [_prose(draw, 200) for _ in range(3)]
    own_texts, book = [f"<{_prose(draw, draw.randint(0, 40))}>" for _ in range(12)], ""
    for own_text in own_texts:
        start = draw.randrange(700)
        excerpt = draw.choice(scored)[start : start + draw.randint(30, 400)]
        book += own_text + draw.choice([excerpt, " ".join(excerpt.split()), excerpt.capitalize()])
    size = draw.choice([7, 90, 10**6])
    rows = [
        (Continued if at else Pair)("", book[at : at + size]) for at in range(0, len(book), size)
    ]

    kept_rows, left_out = _remaining(rows, scored)
    documents = [compact(row.target) for row in joined(kept_rows)]
    lines = [compact(line) for text in scored for line in text.split("\n")]
    forbidden = [line for line in lines if len(line) >= LONG_LINE] + [
        text[at : at + LONG_PASSAGE]
        for text in map(compact, scored)
        for at in range(len(text) - LONG_PASSAGE + 1)
    ]
    assert any(passage in compact(book) for passage in forbidden)
    assert not [passage for passage in forbidden if any(passage in text for text in documents)]
    assert all(any(compact(own) in text for text in documents) for own in own_texts)
    assert sum(len(row.target) for row in kept_rows) + left_out.characters == len(book)


def test_common_phrases_and_rules_stay():
    shared = "he said that it was\n" + "-" * 70 + "\nYes.\n"
    rows = [Pair("", f"One day {shared} late."), Pair("", "Yes.")]
    assert _remaining(rows, [f"At noon {shared} early."]) == (rows, LeftOut())


def test_a_short_document_is_a_copy_but_a_short_paragraph_is_not():
    rows = [Pair("", "No."), Pair("", " yes.\n")]
    assert _remaining(rows, ["Yes."])[0] == rows[:1]
    assert _remaining(rows, ["Yes."], paragraphs=True)[0] == rows


def test_the_text_on_both_sides_of_a_cut_is_not_joined():
    excerpt = _prose(random.Random(0), 100).strip()
    kept_rows, left_out = _remaining([Pair("", f"< {excerpt} >")], [excerpt])
    assert [row.target for row in joined(kept_rows)] == ["< ", " >"]
    assert (left_out.rows, left_out.passages, left_out.characters) == (0, 1, len(excerpt))


def test_the_training_text_streams():
    draw = random.Random(0)
    index = ScoredText([], [_prose(draw, 1000)], paragraphs=False)
    rows = (Pair("", draw.randbytes(5000).hex()) for _ in range(3000))
    tracemalloc.start()
    characters = sum(len(row.target) for row in index.removed_from(rows, LeftOut()))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert characters == 30_000_000 and peak < 6e6
