"""However a dev or test set is named or held out, neither the model nor its tokenizer sees it.

Every row of these corpora has a marker of its own. Markers are CJK characters, which a tokenizer
has a token for only if it was trained on them.
"""

import json
import random
import shutil
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

import attnlab
from attnlab.config.layers import Origin, override
from attnlab.data.builtin import Task, register_task
from attnlab.data.vocabulary import Vocabulary
from attnlab.runs.migrations import with_presets_of
from attnlab.runs.workdir import Workdir
from attnlab.training.configuring import configure
from attnlab.training.setup import set_up
from tests.support import settings, tiny_config

MARKERS = [chr(0x4E00 + number) for number in range(200)]


def _words(seed, count):
    draw = random.Random(seed)
    return " ".join("".join(draw.choices("abcdefgh", k=4)) for _ in range(count))


# The marker stands in the middle, since a hold-out may cut a document.
DOCUMENTS = [f"{_words(at, 25)} {x} {_words(-at - 1, 25)}" for at, x in enumerate(MARKERS[:60])]
PAIRS = [(f"{x} {_words(at, 2)}", f"{_words(-at - 1, 2)} {x}") for at, x in enumerate(MARKERS[:60])]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def _save(name, rows):
    """Saves documents or pairs in the format that the name gives."""
    (path := Path(name)).parent.mkdir(exist_ok=True, parents=True)
    records = [
        {"text": row} if isinstance(row, str) else {"source": row[0], "target": row[1]}
        for row in rows
    ]
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
    elif path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
    else:
        path.write_text("".join("\t".join(record.values()) + "\n" for record in records))
    return name


def _language_model(corpus, **values):
    small = {"model.features": 8, "model.embedding_features": 8, "data.tokenizer": "character"}
    return attnlab.load_config("language_model", small | settings(data__train=corpus, **values))


def _markers(text):
    return set(text) & set(MARKERS)


@pytest.fixture
def prepare(monkeypatch):
    """Gives the markers that anything learns from, the markers of each split, and the summary."""
    samples, make = [], Vocabulary.make
    monkeypatch.setattr(Vocabulary, "make", lambda *given: samples.append(given[0]) or make(*given))

    def prepared(config, workdir="run"):
        with set_up(config, Workdir(workdir)) as run:
            data = run.data
        sides = (data.source, data.vocabulary.source), (data.target, data.vocabulary.target)
        trained = "".join(tokenizer.decode(side.tokens.tolist()) for side, tokenizer in sides)
        pieces = data.vocabulary.target.pieces(range(data.vocabulary.target.size))
        learned = _markers(trained + str(samples[-1:]) + "".join(pieces))
        assert _markers(trained) == learned
        return learned, {name: _markers(str(x)) for name, x in data.splits.items()}, data.summary

    return prepared


def _named_sets(way, rows, suffix):
    """Settings that name rows 20 to 24 as a scored set. The training files have them too."""
    scored, train = rows[20:25], _save(f"all{suffix}", rows)
    if way in ("dev", "test"):
        return train, {f"data__{way}": _save(f"scored{suffix}", scored)}
    if way == "leave_out":
        return train, {"data__leave_out": [_save(f"scored{suffix}", scored)]}
    if way == "another format":
        return train, {"data__test": _save("scored.parquet", scored)}
    if way == "several files":
        names = _save(f"a{suffix}", scored[:2]), _save(f"b{suffix}", scored[2:])
        return train, {"data__test": "+".join(names)}
    if way == "pattern":
        _save(f"d/a{suffix}", rows)
        return f"d/*{suffix}", {"data__test": _save(f"d/b{suffix}", scored)}
    _save(f"d/train{suffix}", rows)
    _save(f"d/{way.split()[1]}{suffix}", scored)
    return "d", {"data__test": "d"} if way.endswith("named") else {}


WAYS = ["dev", "test", "leave_out", "another format", "several files", "pattern"]
WAYS += ["folder test", "folder valid", "folder test named"]


@pytest.mark.quick_cases(6)
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", ["pairs", "lexicon", "documents", "book", "paragraphs"])
def test_a_named_set_is_never_trained_on(prepare, kind, way):
    if kind in ("pairs", "lexicon"):
        corpus, values = _named_sets(way, PAIRS, ".tsv")
        config = tiny_config(corpus, data__lexicon=kind == "lexicon", **values)
    else:
        corpus, values = _named_sets(way, DOCUMENTS, ".jsonl" if kind == "documents" else ".txt")
        config = _language_model(corpus, data__paragraphs=kind == "paragraphs", **values)
    learned, splits, summary = prepare(config)
    scored = set(MARKERS[20:25]).union(*splits.values())
    assert learned == set(MARKERS[:60]) - scored
    assert way == "leave_out" or set(MARKERS[20:25]) in splits.values()
    assert summary.left_out + summary.left_out_passages > 0
    assert "Left out of train" in " ".join(summary.lines())


@pytest.mark.parametrize("order", ["in a row", "one after the other", "shuffled", "inside others"])
@pytest.mark.parametrize("kind", ["documents", "short documents", "book", "paragraphs"])
def test_copies_of_held_out_documents_are_never_trained_on(prepare, kind, order):
    documents = DOCUMENTS[:30]
    if kind == "short documents" and order != "inside others":
        documents = [f"Mill {marker} turns." for marker in MARKERS[:30]]
    rows = [text for text in documents for _ in range(2)] if order == "in a row" else documents * 2
    if order == "shuffled":
        random.Random(0).shuffle(rows)
    elif order == "inside others":
        rows[:30] = [f"Quoted: {text} (end)" for text in documents]
    corpus = _save("a.jsonl" if "documents" in kind else "a.txt", rows)
    config = _language_model(corpus, data__paragraphs=kind == "paragraphs")
    learned, splits, summary = prepare(config)
    assert splits["dev"] and splits["test"]
    assert learned == set(MARKERS[:30]) - splits["dev"] - splits["test"]
    assert order == "in a row" or summary.left_out_characters > 0


@pytest.mark.parametrize("tokenizer", ["sentencepiece", "character"])
def test_an_excerpt_of_the_training_book_is_cut_out_and_counted(prepare, tokenizer):
    book = " ".join(DOCUMENTS)
    excerpt = book[book.index(MARKERS[20]) : book.index(MARKERS[24]) + 1]
    Path("excerpt.txt").write_text(excerpt.replace(" a", "\r\na"))  # wrapped anew
    config = _language_model(_save("a.txt", [book]), data__test="excerpt.txt")
    learned, splits, summary = prepare(override(config, {"data.tokenizer": tokenizer}))
    assert learned == set(MARKERS[:60]) - set(MARKERS[20:25]) - splits["dev"]
    assert (summary.left_out_passages, summary.left_out_characters) == (1, len(excerpt))


def test_a_held_out_dev_set_has_no_text_of_the_named_test_set(prepare):
    config = _language_model(_save("a.txt", DOCUMENTS), data__test=_save("b.txt", DOCUMENTS[-1:]))
    _, splits, _ = prepare(config)
    assert splits["dev"] and not splits["dev"] & splits["test"]


def test_copies_of_held_out_pairs_are_never_trained_on(prepare):
    respaced = [(source.replace(" ", "  "), target) for source, target in PAIRS]
    other_targets = [(source, f"{target} too") for source, target in PAIRS]
    corpus = _save("a.tsv", PAIRS + respaced + other_targets)
    learned, splits, _ = prepare(tiny_config(corpus, data__hold_out_test=True))
    assert len(splits["dev"]) == len(splits["test"]) == 6
    assert learned == set(MARKERS[:60]) - splits["dev"] - splits["test"]


def test_every_reference_of_a_test_set_is_left_out(prepare):
    for name, side in (("s.txt", 0), ("r2.txt", 1)):
        _save(name, [pair[side].replace(" ", "  ") for pair in PAIRS[:5]])
    _save("r1.txt", ["another"] * 5)
    config = tiny_config(_save("a.tsv", PAIRS), data__leave_out=["s.txt,r1.txt,r2.txt"])
    assert not prepare(config)[0] & set(MARKERS[:5])


@pytest.mark.parametrize("key", ["data__test", "data__dev", "data__leave_out"])
def test_a_lexicons_word_is_left_out_under_any_pronunciation(prepare, caplog, key):
    scored = _save("b.tsv", [(source, "other sounds") for source, _ in PAIRS[:5]])
    values = {key: [scored] if key == "data__leave_out" else scored}
    learned, _, summary = prepare(tiny_config(_save("a.tsv", PAIRS), data__lexicon=True, **values))
    assert not learned & set(MARKERS[:5])
    assert summary.left_out == 5
    assert "also occur in train" not in caplog.text


@pytest.mark.parametrize("way", ["sister splits", "held out", "another size", "file"])
@pytest.mark.parametrize("has_labels", [True, False], ids=["labelled tokens", "pairs"])
def test_a_tasks_scored_examples_are_never_trained_on(prepare, own_registries, has_labels, way):
    @register_task("marked")
    class Marked(Task):
        labels = has_labels

        def generate(self, least, greatest):
            return [(f"{marker} a", "x y") for marker in MARKERS] * 2

    values = {
        "held out": {"data__dev": "", "data__test": "", "data__hold_out_test": True},
        "another size": {"data__test": "marked/9:test"},
        "file": {"data__test": _save("a.tsv", [(f"{x} a", "x y") for x in MARKERS[:20]])},
    }.get(way, {})
    config = tiny_config("marked:train", model__encoder__kind="none", **values)
    learned, splits, _ = prepare(config)
    assert len(learned) > 100 and splits["dev"] and splits["test"]
    assert not learned & (splits["dev"] | splits["test"])


def _hub_folder():
    _save("hub/README.md", [f"A data set {MARKERS[99]}"])
    _save("hub/data/train-00000-of-00001.parquet", DOCUMENTS[:50])
    _save("hub/data/test-00000-of-00001.parquet", DOCUMENTS[50:])
    return "hub/"


def test_a_data_set_from_the_hub_keeps_its_splits(prepare):
    learned, splits, summary = prepare(_language_model(_hub_folder()))
    assert splits["test"] == set(MARKERS[50:60])
    assert learned == set(MARKERS[:50]) - splits["dev"]
    assert summary.held_out == ["dev"]


def test_keep_overlap_trains_on_the_copies(prepare):
    config = _language_model(_save("a.jsonl", DOCUMENTS * 2), data__keep_overlap=True)
    assert prepare(config)[0] == set(MARKERS[:60])


def _as_an_earlier_release_left_it(workdir):
    """Those releases stored no `legacy_reading`, and read every corpus as that setting does."""
    for name, section in (("config.json", "data"), ("prepared/stamp.json", "settings")):
        stored = json.loads((workdir / name).read_text())
        del stored[section]["legacy_reading"]
        (workdir / name).write_text(json.dumps(stored))


@pytest.mark.slow
def test_a_run_of_an_earlier_release_resumes_on_its_own_text(caplog):
    corpus = _hub_folder()
    _save("hub/copies.txt", DOCUMENTS)
    Path("hub/dump").write_text('{"content": "once read as text"}\n')
    Path("hub/empty.txt").touch()
    config = _language_model(corpus, train__steps=1, train__batch_tokens=64)
    attnlab.train(override(config, {"data.legacy_reading": True}, Origin.PRESET), "run")
    _as_an_earlier_release_left_it(Path("run"))
    tokens = Path("run/prepared/target.tokens").read_bytes()

    caplog.set_level("INFO")
    for is_reused in (True, False):
        caplog.clear()
        with set_up(config, Workdir("run")):
            assert Path("run/prepared/target.tokens").read_bytes() == tokens
        assert ("Reusing" in caplog.text) == is_reused
        assert "An earlier release began this run" in caplog.text
        shutil.rmtree("run/prepared")
    assert with_presets_of(config, [Workdir("run")]).data.legacy_reading  # as a study's next run
    assert not configure(attnlab.load("run").config).data.legacy_reading
