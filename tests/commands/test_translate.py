import json
import os
import pty
import subprocess

import pytest

from attnlab.commands import translate
from attnlab.trained.model import TrainedModel
from tests.support import LSTM, NO_ATTENTION, TRANSFORMER, finish, start

COMMAND = ("translate", f"--workdir={LSTM}")


def test_one_line_for_each_line(cli):
    assert cli(*COMMAND, stdin="a b c\n\nd e f").lines == ["c b a", "", "f e d"]
    assert cli(*COMMAND, stdin="").lines == []


def test_jsonl_and_the_n_best(cli):
    first, blank = map(
        json.loads, cli(*COMMAND, "--n_best=3", "--format=jsonl", stdin="a b c\n\n").lines
    )
    assert (first["line"], first["source"], first["text"]) == (1, "a b c", "c b a")
    assert first["tokens"] == ["▁c", "▁b", "▁a", "</s>"]
    scores = [one["score"] for one in first["n_best"]]
    assert len(scores) == 3
    assert scores == sorted(scores, reverse=True)
    assert (blank["line"], blank["text"]) == (2, "")
    (line,) = cli(*COMMAND, "--n_best=3", stdin="a b c").lines
    assert line.split("\t") == [one["text"] for one in first["n_best"]]


def test_files_prefixes_and_an_ensemble(cli, tmp_path):
    source, prefixes, output = tmp_path / "in.csv", tmp_path / "prefixes", tmp_path / "new/out.txt"
    source.write_text("id;source\n1;a b c\n2;d e f\n", encoding="utf-16")
    prefixes.write_text("\nt\n")
    flags = [*COMMAND, f"--workdir={TRANSFORMER}", f"--input={source}", f"--output={output}"]
    assert cli(*flags, f"--target_prefix_file={prefixes}").lines == []
    first, second = output.read_text().splitlines()
    assert (first, second[:2]) == ("c b a", "t ")
    prefixes.write_text("t\n")
    assert "no line 2" in cli(*flags, f"--target_prefix_file={prefixes}").refusal
    assert output.read_text().startswith("c b a")


def test_the_input_is_never_overwritten(cli, tmp_path):
    (source := tmp_path / "in.txt").write_text("a b c\n")
    (link := tmp_path / "link.txt").symlink_to(source)
    assert "also the input" in cli(*COMMAND, f"--input={source}", f"--output={link}").refusal
    with source.open() as file:
        finish(start(*COMMAND, f"--output={source}", stdin=file), status=1)
    assert source.read_text() == "a b c\n"


def test_long_lines_and_unknown_symbols_are_named(cli):
    outcome = cli(*COMMAND, "--max_length=3", stdin="a b\n" + "a " * 40 + "\nΩ\n")
    assert len(outcome.lines) == 3
    assert "Line 2: the source has 41 tokens" in outcome.err
    assert "Line 3: the source has symbols" in outcome.err
    assert "line 2 has 70,001 tokens" in cli(*COMMAND, stdin="a\n" + "a " * 70_000).refusal
    unfinished = cli("translate", f"--workdir={NO_ATTENTION}", "--max_length=1", stdin="a b c\n")
    assert "Line 1: the output reached its length limit" in unfinished.err


def test_a_long_input_is_held_in_chunks_that_change_no_sample(cli, monkeypatch):
    flags, text = (*COMMAND, "--temperature=2", "--max_length=8"), "a b c d\n" * 10
    whole, sizes, search = cli(*flags, stdin=text).lines, [], TrainedModel.hypotheses
    monkeypatch.setattr(translate, "CHUNK", 4)
    monkeypatch.setattr(
        TrainedModel, "hypotheses", lambda *a: (sizes.append(len(a[1])), search(*a))[1]
    )
    assert cli(*flags, stdin=text).lines == whole
    assert sizes == [4, 4, 2]


@pytest.mark.slow
@pytest.mark.parametrize("terminal", [True, False])
def test_answers_each_line_before_the_next(terminal):
    ours, theirs = pty.openpty() if terminal else os.pipe()[::-1]
    with start(
        *COMMAND, "--format=jsonl", stdin=theirs, environment={"LC_ALL": "C", "PYTHONUTF8": "0"}
    ) as process:
        try:
            for source, wanted in (("a b c", "c b a"), ("d e f", "f e d")):
                os.write(ours, f"{source}\n".encode())
                answer = json.loads(process.stdout.readline())
                assert (answer["text"], answer["tokens"][0][0]) == (wanted, "▁")
            os.write(ours, b"\x04" * terminal)
            if terminal:
                process.wait(60)
        finally:
            os.close(ours)
            os.close(theirs)
        finish(process)


@pytest.mark.slow
def test_a_closed_pipe_ends_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    process = start(*COMMAND, stdout=writer, stdin=subprocess.PIPE)
    os.close(writer)
    assert finish(process, "a b c\n", status=141)[1] == ""
