"""The first pass over a corpus of pairs chooses the held-out sources and the tokenizer's sample."""

import collections

import numpy as np

from attnlab.data.pairs import Pair
from attnlab.data.prepare import PairPreparation
from tests.support import config_of

PAIRS = [Pair(f"s{number // 2}", str(number)) for number in range(20_000)]


def _survey(path, pairs, **settings):
    path.write_text("".join(f"{source}\t{target}\n" for source, target in pairs))
    preparation = PairPreparation(config_of(data__train=str(path), **settings).data)
    return preparation._split_of_source, preparation._sample


def test_held_out_sources_do_not_depend_on_the_order_of_the_rows(tmp_path):
    settings = {"data__hold_out": 50, "data__hold_out_test": True}
    held_out, sample = _survey(tmp_path / "a.tsv", PAIRS, **settings)
    assert held_out == _survey(tmp_path / "b.tsv", PAIRS[::-1], **settings)[0]
    assert collections.Counter(held_out.values()) == {"dev": 50, "test": 50}
    assert sample == [pair for pair in PAIRS if pair.source not in held_out]


def test_a_small_corpus_gives_up_a_tenth(tmp_path):
    assert len(_survey(tmp_path / "a.tsv", PAIRS[:200])[0]) == 10


def test_the_tokenizers_sample_is_bounded_and_even(tmp_path):
    settings = {"data__tokenizer_sample": 2000, "data__dev": "copy:dev"}
    _, sample = _survey(tmp_path / "a.tsv", PAIRS, **settings)
    quarters = np.bincount([int(pair.target) // 5000 for pair in sample])
    assert 1700 < len(sample) <= 2000
    assert quarters.min() > 0.2 * len(sample)
