import pytest

from attnlab.data.token_store import map_tokens
from attnlab.data.tokenizers import SentencePieceTokenizer
from attnlab.runs.workdir import Workdir
from tests.support import NO_ATTENTION, tiny_flags, write_reversals


@pytest.fixture
def prepare(cli, tmp_path):
    return lambda corpus, **more: cli("prepare", *tiny_flags(corpus, tmp_path / "run", **more))


def test_shows_what_it_read_dropped_and_found_twice(cli, prepare, tmp_path):
    (corpus := tmp_path / "a.tsv").write_text(
        "a b\tb a\n\tx\nc\tc d\n" + "e " * 9 + "\te\nf g\tg f\n"
    )
    (dev := tmp_path / "dev.tsv").write_text("c\tc d\nf g\tf\nz\tz\n")
    outcome = prepare(corpus, data__dev=dev, data__max_length=5)
    assert outcome.lines[1:7] == [
        "  'a b' -> 'b a'",
        "  '' -> 'x'",
        "  'e e e e e e e e e' -> 'e'",
        "Pairs: 2 train, 3 dev.",
        "Dropped from train: 1 with a blank side (pair 2).",
        "Dropped from train: 1 over data.max_length=5 tokens (pair 4).",
    ]
    assert "mean 3.0, median 3, 99% up to 3, longest 3" in outcome.lines[7]
    assert "Left out of train: 1 pairs that dev or test has too." in outcome.lines
    assert "1 of 3 dev sources also occur in train" in outcome.err

    workdir = Workdir(tmp_path / "run")
    tokenizer = workdir.read_vocabulary().target
    sides = [
        map_tokens(workdir.prepared / side, tokenizer.size, 2) for side in ("source", "target")
    ]
    pairs = [tuple(tokenizer.decode(side[index]) for side in sides) for index in range(2)]
    assert pairs == [("a b", "b a"), ("f g", "g f")]
    assert "no checkpoint yet" in cli("translate", f"--workdir={workdir}").refusal


def test_reused_until_the_files_or_the_settings_change(prepare, tmp_path):
    def reused(**more):
        outcome = prepare(corpus, **more)
        assert outcome.lines
        return "Reusing" in outcome.err

    corpus = write_reversals(tmp_path / "a.tsv")
    assert [reused(), reused(), reused(model__features=32, seed=1)] == [False, True, True]
    corpus.write_text(corpus.read_text().replace("a", "z"))
    assert [reused(), reused()] == [False, True]
    (tmp_path / "run/prepared/source.tokens").write_bytes(b"\3\0")
    assert [reused(), reused(data__max_length=5), reused()] == [False, False, False]
    corpus.unlink()
    assert "prepared earlier stands in" in prepare(corpus).err


def test_own_and_separate_vocabularies(prepare, tmp_path):
    corpus, own = write_reversals(tmp_path / "a.tsv"), SentencePieceTokenizer.train(["a b c"], 300)
    (model := tmp_path / "own.model").write_bytes(own.to_bytes())
    choice = {"data__tokenizer": "sentencepiece", "data__target_sentencepiece_model": model}
    assert prepare(corpus, **choice).status == 0
    vocabulary = Workdir(tmp_path / "run").read_vocabulary()
    assert vocabulary.source.to_bytes() != vocabulary.target.to_bytes() == own.to_bytes()


def test_a_refused_corpus_leaves_no_workdir(prepare, tmp_path):
    assert "no file" in prepare(tmp_path / "absent.tsv").refusal
    assert not list(tmp_path.iterdir())


def test_dev_in_the_other_direction_is_refused(prepare, tmp_path):
    (train := tmp_path / "train.csv").write_text("en,de\na,x\n")
    (dev := tmp_path / "dev.csv").write_text("DE,EN\ny,b\n")
    assert "the other way round" in prepare(train, data__dev=dev).refusal
    assert prepare(train, data__dev=dev, data__source_lang="en").status == 0


def test_an_overlong_pair_is_dropped_even_if_its_source_is_held_out(prepare, tmp_path):
    (corpus := tmp_path / "a.tsv").write_text(
        "".join(f"{s}\tx\n{s}\t{'y ' * 5000}\n" for s in "ab")
    )
    outcome = prepare(corpus)
    assert "Pairs: 1 train, 1 dev (held out from train)." in outcome.lines
    assert "2 over data.max_length=256 tokens (pair 2, 4)" in outcome.out


def test_letters_that_a_parent_lacks_get_advice_that_helps(prepare, tmp_path):
    (corpus := tmp_path / "a.tsv").write_text("".join(f"ж {n}\tя {n}\n" for n in range(20)))
    log = prepare(corpus, train__init_from=NO_ATTENTION).err
    assert "unknown to the vocabulary. The parent run" in log
    assert "vocab_size" not in log
