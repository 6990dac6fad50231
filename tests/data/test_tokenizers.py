import io
import json
import random
import re

import pytest
import sentencepiece
from hypothesis import given
from hypothesis import strategies as st

from attnlab.batch import END, PAD, UNKNOWN
from attnlab.data.readers.text import normalise_spaces
from attnlab.data.tokenizers import ImportedTokenizer, SentencePieceTokenizer, SymbolTokenizer
from attnlab.data.vocabulary import read_sentencepiece, stored_tokenizer
from attnlab.errors import UserError
from tests.support import TINY_MODELS

_draw = random.Random(0)
WORDS = ["the", "cat", "sat", "on", "a", "mat", "</s>", "<pad>", "while", "dogs", "barked"]
TEXTS = [" ".join(_draw.choices(WORDS, k=6)) for _ in range(200)]
PIECES = SentencePieceTokenizer.train(TEXTS, 8000)
ALL = [PIECES, *(SymbolTokenizer.train(kind, TEXTS, 100) for kind in ("character", "whitespace"))]
ANY_TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\0\u2581"))


@pytest.mark.parametrize("text", ["½", "︰２", "a 🙂 cat", "你好", "no\xa0break", "ﬁ"])
def test_unseen_characters_survive(text):
    assert PIECES.decode(PIECES.encode(text)) == text


@given(ANY_TEXT)
def test_any_text_survives_sentencepiece(text):
    assert PIECES.decode(PIECES.encode(text)) == normalise_spaces(text)


@given(st.lists(ANY_TEXT, min_size=1, max_size=5), st.sampled_from(["character", "whitespace"]))
def test_training_text_survives_symbol_tokenizers(texts, kind):
    tokenizer = SymbolTokenizer.train(kind, texts, 10_000)
    assert [tokenizer.decode(ids) for ids in tokenizer.encode_all(texts)] == list(
        map(normalise_spaces, texts)
    )


@pytest.mark.parametrize("tokenizer", ALL)
def test_control_tokens_in_text_stay_text_also_after_storing(tokenizer):
    stored, text = stored_tokenizer(tokenizer.suffix, tokenizer.to_bytes()), "a </s> <pad> cat"
    *ids, last = stored.encode(text)
    assert [*ids, last] == tokenizer.encode(text)
    assert last == END
    assert not {PAD, END, UNKNOWN} & set(ids)
    assert stored.decode(ids) == text


@pytest.mark.parametrize("tokenizer", ALL)
def test_tokens_know_their_words(tokenizer):
    ids = tokenizer.encode("the catmat sat")
    numbers = tokenizer.word_numbers(ids)
    assert numbers[-1] is None
    assert set(numbers) == {0, 1, 2, None}
    assert tokenizer.decode([i for i, word in zip(ids, numbers, strict=True) if word == 2]) == "sat"


@pytest.mark.parametrize("size", [40, 400, 8000])
def test_the_vocabulary_size_is_an_upper_bound(size):
    assert SentencePieceTokenizer.train(TEXTS, size).size <= size


def test_a_users_model_keeps_its_pieces_whatever_its_ids(tmp_path):
    model = io.BytesIO()  # by default <unk> is 0, <s> is 1, </s> is 2, and there is no padding
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS), model_writer=model, vocab_size=32, minloglevel=2
    )
    (path := tmp_path / "own.model").write_bytes(model.getvalue())
    ours, theirs = read_sentencepiece(path), sentencepiece.SentencePieceProcessor(str(path))
    ids = ours.encode("the dogs barked")
    assert ours.pieces(ids) == [*theirs.encode("the dogs barked", out_type=str), "</s>"]
    assert ours.decode(ids) == "the dogs barked"
    assert UNKNOWN in ours.encode("Ω")


@pytest.mark.parametrize("content", [b"", b"the\t-1.0\ncat\t-2.0\n"])
def test_a_file_that_is_no_model_is_refused(tmp_path, content):
    (path := tmp_path / "own.vocab").write_bytes(content)
    with pytest.raises(UserError, match="no SentencePiece model"):
        read_sentencepiece(path)


CODE = ["def f(x):\n    if x:\n\t\treturn 1\n    return 2\n\n\n"] * 50
VERBATIM = [
    SentencePieceTokenizer.train(CODE, 8000, verbatim=True),
    SymbolTokenizer.train("character", CODE, 8000, verbatim=True),
    SentencePieceTokenizer.train(TEXTS, 40).verbatim(),  # as a user's own, without bytes
]


@pytest.mark.parametrize("tokenizer", VERBATIM)
@given(st.text(st.characters(codec="utf-8") | st.sampled_from(" \n\t\r\u2581\u0301x")))
def test_a_language_models_tokenizer_gives_any_text_back(tokenizer, text):
    stored = stored_tokenizer(tokenizer.suffix, tokenizer.to_bytes())
    assert stored.decode(ids := stored.encode_text(text)) == text
    assert not {PAD, END, UNKNOWN} & set(ids)


def test_among_words_a_line_break_is_a_token():
    tokenizer = SymbolTokenizer.train("whitespace", CODE, 100, verbatim=True)
    assert tokenizer.decode(tokenizer.encode_text("if  x:\n\n  return 1")) == "if x:\n\nreturn 1"


def _byte_level_tokenizer():
    """As in GPT-2, a token may be a character's first bytes, or hold bytes of two characters."""
    described = json.loads((TINY_MODELS / "gpt2/tokenizer.json").read_text())
    alphabet = map(chr, [*range(33, 127), *range(161, 173), *range(174, 324)])  # one for each byte
    merges = [["æ", "Ŀ"], ["±", "ä"]]  # the first two bytes of 東; its last with the first of 京
    vocab = {token: at for at, token in enumerate(["</s>", *alphabet, *map("".join, merges)])}
    described["model"] |= {"vocab": vocab, "merges": merges}
    described |= {"added_tokens": [], "post_processor": None}
    return ImportedTokenizer(json.dumps(described), 0, 0, len(vocab))


@pytest.mark.parametrize("tokenizer", [*VERBATIM[:2], _byte_level_tokenizer()])
@pytest.mark.parametrize("text", ["東京は雨", "雨雨x🙂é"])
def test_a_part_of_a_character_is_labelled_as_a_part(tokenizer, text):
    """The labels spell the text once, if the parts 1 to n of n count as one."""
    labels, spelt = tokenizer.pieces(tokenizer.encode_text(text)), ""
    while labels:
        part = re.fullmatch(r"(.+)\[1/(\d+)\]", labels[0])
        whole, count = (part[1], int(part[2])) if part else (labels[0], 1)
        assert count == 1 or labels[:count] == [f"{whole}[{n + 1}/{count}]" for n in range(count)]
        labels, spelt = labels[count:], spelt + whole
    assert spelt == text
