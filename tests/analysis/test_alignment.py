import io
import json

import numpy as np
import pytest
import sentencepiece

from attnlab.analysis.alignment import choose_and_score, read_gold
from attnlab.analysis.maps import SentenceAttention, Side
from attnlab.data.pairs import Pair
from attnlab.data.tokenizers import SentencePieceTokenizer
from attnlab.errors import UserError
from tests.support import LSTM, read

PAIRS = [Pair("a b c", "x y z")] * 2


def _gold(tmp_path, content, first=None):
    (tmp_path / "gold").write_bytes(content)
    return read_gold(tmp_path / "gold", PAIRS, first)


def test_the_choice_is_made_on_one_half_and_scored_on_the_other(tmp_path):
    side = Side("a b c", [*"abc", "</s>"], [0, 1, 2, None])
    lagging, flat = np.eye(4, k=-1), 3 * np.eye(4)[[2] * 4]
    sentence = SentenceAttention(side, side, {"cross": np.array([[flat, flat], [flat, lagging]])})
    gold = _gold(tmp_path, b"1-1 2-2 3-3\n1-1 2p2 3-2 3p1\n")
    found = choose_and_score(iter([sentence] * 2), gold, {})
    assert (found["layer"], found["head"], found["shift"], found["aer_chosen_on"]) == (1, 1, 1, 0)
    # Of 3 links, 1 is sure and 2 are possible, and 2 are sure in all.
    assert [found[n] for n in ("aer", "precision", "recall")] == pytest.approx([40, 200 / 3, 50])
    assert choose_and_score(iter([sentence] * 2), gold, {"shift": 0})["aer_chosen_on"] > 0


def test_gold_links_as_people_save_them(tmp_path):
    wanted = [({(0, 1)}, {(0, 1), (2, 2)}), (set(), set())]
    with_ids = b"s1\t1-2 3p3\ns2\t\n", b"0\t0-1\t2p2\n1\n"
    for content in (*with_ids, b"1-2 3p3\n\n", b"\xef\xbb\xbf0-1\t2?2 \r\n\r\n\r\n"):
        assert _gold(tmp_path, content) == wanted
    assert _gold(tmp_path, b"1-2\n2-2\n", 1)[0].sure == {(0, 1)}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"1-2\n2-2\n", "from 0 or from 1"),
        (b"0-0\n3-3\n", "line 2: counted from 0, the link 3-3"),
        (b"0-0\n", "1 lines for 2 pairs"),
        (b"0-0\n1 1 S\n", "line 2: '1' is no link"),
    ],
)
def test_gold_links_that_cannot_be_read(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        _gold(tmp_path, content)


def test_the_command_finds_a_reversal_and_drops_the_prefix(cli, tmp_path):
    (tmp_path / "a.tsv").write_text("a b c\tc b a\nd e f g\tg f e d\n")
    (tmp_path / "gold").write_text("0-2 1-1 2-0\n0-3 1-2 2-1 3-0\n")
    flags = "align", f"--workdir={LSTM}", f"--corpus={tmp_path}/a.tsv"
    found = json.loads(cli(*flags, f"--gold={tmp_path}/gold", "--json").out)
    chosen = f"--layer={found['layer']}", f"--shift={found['shift']}"
    assert found["aer"] == 0
    assert cli(*flags, *chosen).out == (tmp_path / "gold").read_text()
    assert cli(*flags, *chosen, "--prefix=t s").out == (tmp_path / "gold").read_text()
    (tmp_path / "s.txt").write_text("1\ta b c\n2\td e f g\n")
    (tmp_path / "t.txt").write_text("1\tc b a\n2\tg f e d\n")
    with_ids = f"--corpus={tmp_path}/s.txt,{tmp_path}/t.txt"
    assert cli(*flags[:2], with_ids, *chosen).out == (tmp_path / "gold").read_text()
    assert " ".join(chosen) in cli(*flags, f"--gold={tmp_path}/gold").out


def test_lines_whose_ids_differ_are_refused(tmp_path):
    (tmp_path / "s").write_text("1\ta\n2\tb\n")
    (tmp_path / "t").write_text("1\tx\n3\tz\n")
    with pytest.raises(UserError, match=r"Line 2 starts with '2' in .*s, '3' in"):
        read(f"{tmp_path}/s,{tmp_path}/t")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("the \u200b cat sat", [0, 2, 3]),
        ("\u200b the cat \u200b", [1, 2]),
        ("the big´s cat", [0, 1, 2]),
        ("big´s \u200b the\xa0cat", [0, 2, 3]),
    ],
)
def test_words_are_numbered_as_given_whatever_the_tokenizer_makes_of_them(text, words):
    sentencepiece.SentencePieceTrainer.train(  # by default it normalises as T5's does
        sentence_iterator=iter(["the big cat sat"]),
        model_writer=(model := io.BytesIO()),
        model_type="bpe",
        vocab_size=20,
        minloglevel=2,
    )
    tokenizer = SentencePieceTokenizer(model.getvalue())
    side = Side.of(text, ids := tokenizer.encode(text), tokenizer)
    sentence = SentenceAttention(side, side, {"cross": np.eye(len(ids))[None, None]})
    assert sentence.alignment() == [(word, word) for word in words]
    last = [index for index, word in zip(ids, side.words, strict=True) if word == words[-1]]
    assert tokenizer.decode(last) == text.split()[words[-1]]
