"""In every command that reads inputs, output i belongs to input i, even if an input is empty."""

import csv
import json

import numpy as np
import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from tests.support import IMPORTED, LSTM_TEXT, TRANSFORMER, model

GPT2 = IMPORTED / "imported_gpt2"
TEXTS = ["", "The cat", "", "The dog"]
SOURCES = ["", "a b c", "", "", "d e"]
TABLES = [".jsonl", ".json", ".parquet", ".csv", ".tsv"]


def _save(path, **columns):
    records = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    rows = [list(columns), *(list(record.values()) for record in records)]
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.table(columns), path)
    elif path.suffix == ".json":
        path.write_text(json.dumps(records))
    elif path.suffix in (".jsonl", ".00", ""):
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
    elif path.suffix == ".xlsx":
        book = openpyxl.Workbook()
        for row in rows:
            book.active.append([cell or None for cell in row])
        book.save(path)
    elif path.suffix == ".txt":  # without a header
        path.write_text("".join("\t".join(row).strip("\t") + "\n" for row in rows[1:]))
    else:
        with path.open("w", newline="") as file:
            csv.writer(file, delimiter="," if path.suffix == ".csv" else "\t").writerows(rows)
    return path


def _records(outcome):
    records = list(map(json.loads, outcome.lines))
    assert [record["line"] for record in records] == list(range(1, len(records) + 1))
    return records


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("suffix", [*TABLES, ".txt", ".jsonl.00", ""])
def test_a_language_model_scores_and_continues_each_row(cli, tmp_path, suffix):
    texts = TEXTS if suffix == ".txt" else [*TEXTS, " two\n\nlines "]
    path, flags = (
        _save(tmp_path / f"a{suffix}", text=texts),
        (f"--workdir={GPT2}", "--format=jsonl"),
    )
    scored = _records(cli("score", f"--corpus={path}", *flags))
    assert [record["text"] for record in scored] == texts
    wanted = [score.log_prob for score in model(GPT2).score(texts)]
    assert [record["log_prob"] for record in scored] == pytest.approx(wanted, abs=1e-4)
    generated = _records(cli("generate", f"--input={path}", "--max_length=1", *flags))
    assert [record["prompt"] for record in generated] == texts


def test_a_model_of_paragraphs_gives_one_score_for_a_row_of_several(cli, tmp_path):
    texts = [*TEXTS, "The cow moos.\nThe owl hoots."]
    flags = f"--workdir={LSTM_TEXT}", f"--corpus={_save(tmp_path / 'a.jsonl', text=texts)}"
    assert [record["text"] for record in _records(cli("score", *flags, "--format=jsonl"))] == texts


@pytest.mark.quick_cases(4)
@pytest.mark.parametrize("suffix", [*TABLES, ".xlsx", ".txt"])
@pytest.mark.parametrize(
    "command",
    [
        "translate --input",
        "score --corpus",
        "align --corpus",
        "inspect --input",
        "inspect --corpus",
    ],
)
def test_a_row_of_pairs_gets_the_output_that_it_gets_alone(cli, tmp_path, command, suffix):
    name, flag = command.split()
    more = ["--alignments"] if name == "inspect" else []
    more += ["--source_column=1"] if suffix == ".txt" else []

    def outputs(sources):
        path = _save(tmp_path / f"a{suffix}", source=sources, target=[x[::-1] for x in sources])
        return cli(name, f"--workdir={TRANSFORMER}", f"{flag}={path}", *more).lines

    together, without_empty_rows = outputs(SOURCES), outputs(["a b c", "d e"])
    assert len(together) == len(SOURCES)
    assert together[0] == together[2] == together[3] not in without_empty_rows
    if name == "score":
        totals = [
            float(line.split()[0]) for line in (together[1], together[4], *without_empty_rows)
        ]
        np.testing.assert_allclose(totals[:2], totals[2:], atol=1e-3)
    else:
        assert [together[1], together[4]] == without_empty_rows


def test_a_row_that_equals_the_header_gets_its_output(cli, tmp_path):
    path = _save(tmp_path / "a.csv", source=["a b", "source", "c d"])
    outcome = cli("translate", f"--workdir={TRANSFORMER}", f"--input={path}", "--format=jsonl")
    assert [record["source"] for record in _records(outcome)] == ["a b", "source", "c d"]


def test_a_segment_without_a_reference_gets_its_score(cli, tmp_path):
    (path := tmp_path / "a.xml").write_text(
        '<dataset><doc id="d"><src><seg id="1">a b</seg><seg id="2">c d</seg></src>'
        '<ref><seg id="2">d c</seg></ref></doc></dataset>'
    )
    outcome = cli("score", f"--workdir={TRANSFORMER}", f"--corpus={path}", "--format=jsonl")
    assert [record["source"] for record in _records(outcome)] == ["a b", "c d"]


@pytest.mark.parametrize("aligned", [False, True])
def test_evaluate_writes_an_item_for_each_pair(cli, tmp_path, aligned):
    columns = {"source": SOURCES, "target": [source[::-1] for source in SOURCES]}
    corpus = _save(tmp_path / "a.jsonl", **columns)
    if aligned:
        corpus = ",".join(str(_save(tmp_path / f"{x}.txt", text=columns[x])) for x in columns)
    output = tmp_path / "items.jsonl"
    assert cli(
        "evaluate", f"--workdir={TRANSFORMER}", f"--corpus={corpus}", f"--output={output}"
    ).lines
    assert [json.loads(line)["source"] for line in output.read_text().splitlines()] == SOURCES


@pytest.mark.parametrize("flag", ["--input", "--target_prefix_file", "standard input"])
def test_utf_8_input_is_refused_under_another_encoding(cli, tmp_path, flag):
    (path := tmp_path / "new.txt").write_text("é\n", "utf-8")
    flags, stdin = ([f"{flag}={path}"], "a\n") if flag.startswith("--") else ([], "é\n")
    outcome = cli("translate", f"--workdir={TRANSFORMER}", "--encoding=cp1252", *flags, stdin=stdin)
    assert f"{path if flags else flag} is UTF-8 text" in outcome.refusal
