import itertools
import sys

import pytest

from attnlab.data.builtin import token_weights
from attnlab.data.tokenizers import SymbolTokenizer
from attnlab.errors import UserError
from tests.support import config_of, read


def test_cmudict_has_no_word_in_two_splits_and_no_stress_marks():
    splits = [read(f"cmudict:{split}") for split in ("train", "dev", "test")]
    for one, other in itertools.combinations(splits, 2):
        assert not {word for word, _ in one} & {word for word, _ in other}
    pairs = set(itertools.chain(*splits))
    assert {("cat", "K AE T"), ("read", "R EH D"), ("read", "R IY D")} <= pairs
    assert len({phoneme for _, phonemes in pairs for phoneme in phonemes.split()}) == 39
    assert "cmudict" not in sys.modules  # its code is under the GPL


def _swapped(row):
    return [row[min(at ^ 1, len(row) - 1)] for at in range(len(row))]


@pytest.mark.parametrize(
    ("task", "rule"),
    [
        ("copy", list),
        ("swap", _swapped),
        ("reverse", reversed),
        ("sort", sorted),
        ("ends", lambda row: (min(row[0], row[-1]), max(row[0], row[-1]))),
    ],
)
def test_generated_tasks(task, rule):
    pairs = read(f"{task}:dev")
    assert len(pairs) > 100
    assert all(target.split() == list(rule(source.split())) for source, target in pairs)


@pytest.mark.parametrize(
    ("corpus", "hint"), [("cmudict", "cmudict:train"), ("revers:dev", "reverse")]
)
def test_a_wrong_name_gets_a_hint(corpus, hint):
    with pytest.raises(UserError, match=hint):
        read(corpus)


@pytest.mark.parametrize(("size", "lengths"), [("1-40", range(1, 41)), ("16", [16])])
def test_a_task_takes_a_size(size, lengths):
    assert {len(source.split()) for source, _ in read(f"reverse/{size}:train")} == set(lengths)


def test_addition_is_right_and_written_from_the_lowest_digit():
    for source, target in read("addition/3-5:dev"):
        terms = source.replace(" ", "")[::-1].split("+")
        assert 3 <= max(map(len, terms)) <= 5
        assert str(sum(map(int, terms))) == target.replace(" ", "")[::-1]


def test_recall_asks_for_each_key_once_and_only_the_answers_count():
    pairs = read("recall/4:dev")
    for source, target in pairs:
        given, asked = source.split(), target.replace(".", "").split()
        table = dict(zip(given[::2], given[1::2], strict=True))
        assert len(table) == len(asked) / 2 == 4
        assert table == dict(zip(asked[::2], asked[1::2], strict=True))
    tokenizer = SymbolTokenizer.train("whitespace", [target for _, target in pairs], 999)
    counted = token_weights("recall/4:train", tokenizer)[tokenizer.encode("k1 v2 . k3 v4")]
    assert counted.tolist() == [0, 1, 0, 0, 1, 0]
    config = config_of(data__train="recall/4:train")
    assert (config.train.metric, config.data.shared_vocab) == ("accuracy", True)
    with pytest.raises(UserError, match="needs whitespace"):
        config_of(data__train="recall/4:train", data__source_tokenizer="character")
