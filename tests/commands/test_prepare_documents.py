"""`prepare` with a language model's preset, on the files that people download."""

import csv
import json
from pathlib import Path

import pytest
from xopen import xopen

from attnlab.runs.workdir import Workdir

TEXTS = [f'Mill {number} turns,\n\n  "it" is wet. ' for number in range(60)]
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'4d' * 32}\nsize 12345\n"


@pytest.fixture
def prepare(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(corpus, preset="transformer_lm", **data):
        data = {"train": corpus, "tokenizer": "character"} | data
        flags = [f"--config.data.{key}={value}" for key, value in data.items()]
        return cli("prepare", f"--config={preset}", "--workdir=run", *flags)

    return run


def _save(name, rows):
    Path(name).parent.mkdir(exist_ok=True)
    with xopen(name, "w", newline="") as file:
        if name.endswith(("csv", "tsv")):
            writer = csv.DictWriter(file, rows[0], delimiter="," if name.endswith("csv") else "\t")
            writer.writeheader()
            writer.writerows(rows)
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)
    return name


def _assert_one_document_a_row(outcome):
    assert "in 54 documents" in " ".join(outcome.lines)
    assert [row.target for row in Workdir("run").read_split("test")] == TEXTS[-3:]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.tsv"])
@pytest.mark.parametrize("preset", ["transformer_lm", "language_model"])
def test_a_language_model_reads_documents_or_asks_for_their_column(prepare, preset, name):
    _save(name, [{"id": number, "content": text} for number, text in enumerate(TEXTS)])
    refusal = prepare(name, preset).refusal
    assert "['id', 'content']. Which column holds the text?" in refusal
    _assert_one_document_a_row(prepare(name, preset, target_column="content"))
    _save(name, [{"id": number, "text": text} for number, text in enumerate(TEXTS)])
    _assert_one_document_a_row(prepare(name, preset))
    _assert_one_document_a_row(prepare(name, preset, target_column="text"))


def test_a_cell_may_hold_a_long_document(prepare):
    _save("a.csv", [{"text": " ".join(map(str, range(30_000)))}, {"text": "The end."}])
    assert prepare("a.csv").status == 0
    assert csv.field_size_limit() == 131_072
    assert Workdir("run").read_split("test")[-1].target == "The end."


@pytest.mark.parametrize("more", [{}, {"id": 1}, {"id": "a", "source": "web"}])
def test_chats_are_refused_as_chats(prepare, more):
    _save("a.jsonl", [{"messages": [{"role": "user", "content": x}]} | more for x in TEXTS])
    assert "a.jsonl, line 1: holds a chat's messages" in prepare("a.jsonl").refusal


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
@pytest.mark.parametrize("columns", ["de en", "input output", "prompt completion"])
def test_columns_that_name_a_pair_stay_pairs(prepare, name, columns):
    _save(name, [dict.fromkeys(columns.split(), f"line {number}") for number in range(60)])
    assert "Pairs: 48 train" in prepare(name).out


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_no_model_learns_to_map_an_id_to_a_text(prepare, name):
    _save(name, [{"id": number, "content": text} for number, text in enumerate(TEXTS)])
    assert "has a column of ids" in prepare(name, "transformer").refusal


@pytest.mark.parametrize(
    "name", ["dump.zst", "docs.jsonl.00", "c4.json-00000-of-01024.gz", "docs.txt", "docs.bin.xz"]
)
def test_json_lines_are_known_under_any_name(prepare, name):
    _assert_one_document_a_row(prepare(_save(name, [{"text": text} for text in TEXTS])))
    _save(name, [{"source": f"a {number}", "target": "b"} for number in range(60)])
    assert "'a 0' -> 'b'" in prepare(name).out


@pytest.mark.parametrize("name", ["docs.jsonl.01", "xab"])
def test_json_lines_that_were_cut_inside_a_row_are_refused(prepare, name):
    path = Path(_save(name, [{"text": text} for text in TEXTS]))
    path.write_text(path.read_text()[12:])
    assert f"{name}, line 1: not a JSON object" in prepare(name).refusal


@pytest.mark.parametrize("suffix", [".txt", ".jsonl", ".jsonl.zst", ".parquet", ".tsv"])
@pytest.mark.parametrize(
    ("content", "cause"),
    [("", "is an empty file"), (LFS_POINTER, "is a Git LFS pointer")],
    ids=["empty", "LFS"],
)
def test_a_shard_that_was_not_downloaded_is_refused_by_name(prepare, suffix, content, cause):
    rows = [{"source": "a", "target": "b"}] if suffix == ".tsv" else [{"text": "Some text."}]
    for number in range(25):
        _save(f"d/{number}{'.tsv' if suffix == '.tsv' else '.jsonl'}", rows)
    Path(f"d/13b{suffix}").write_text(content)
    assert f"d/13b{suffix} {cause}" in prepare("d").refusal


def test_an_empty_source_file_is_no_fault(prepare):
    Path("src").mkdir()
    Path("src/__init__.py").touch()
    Path("src/test_mills.py").write_text("".join(TEXTS))
    assert prepare("src").status == 0


def test_utf_8_references_beside_an_old_training_file_are_refused(prepare):
    Path("old.tsv").write_text("".join(f"Grüße {n}\tb\n" for n in range(20)), "cp1252")
    Path("new.tsv").write_text("Köln\tnaïve\n", "utf-8")
    outcome = prepare("old.tsv", "transformer", encoding="cp1252", test="new.tsv")
    assert "new.tsv is UTF-8 text" in outcome.refusal
