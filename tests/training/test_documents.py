"""From documents as people have them to a model that has read every character."""

import json
import math

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from xopen import xopen

import attnlab
from attnlab.batch import END
from attnlab.data.readers import documents
from attnlab.runs.workdir import Workdir
from attnlab.training.setup import set_up
from tests.support import LSTM_TEXT, TINY_MODELS, story, write_reversals

CODE = "def f(x):\n    if x:\n        return 1\n    return 2\n\n\n"
MILLS = [f"Mill {n} turns.\nIt is wet." for n in range(60)]
SMALL = {"model.features": 32, "model.embedding_features": 32, "data.window": 16}


def _config(corpus, **values):
    own = {key.replace("__", "."): value for key, value in values.items()}
    return attnlab.load_config("language_model", SMALL | {"data.train": str(corpus)} | own)


def _prepared(config, workdir):
    """The documents that are trained on, those of dev and test, and the summary."""
    with set_up(config, Workdir(workdir)) as run:
        tokens, tokenizer = np.array(run.data.target.tokens), run.data.vocabulary.target
    parts = np.split(tokens, np.flatnonzero(tokens == END))[1:]
    held = ([row.target for row in run.data.splits[name]] for name in ("dev", "test"))
    return [tokenizer.decode(part.tolist()) for part in parts], *held, run.data.summary


@pytest.mark.parametrize("tokenizer", ["sentencepiece", "character"])
@pytest.mark.parametrize(
    "text",
    [CODE * 100, "Roses,\n\n  are  red\t\n" * 99, "e\u0301 ab" * 220_000],
    ids=["code", "verse", "line"],
)
def test_every_character_is_kept(tmp_path, text, tokenizer):
    (path := tmp_path / "a.txt").write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    (train,), (dev,), (test,), summary = _prepared(
        _config(path, data__tokenizer=tokenizer), tmp_path / "run"
    )
    assert train + dev + test == text
    assert sum(summary.characters.values()) == len(text)


@pytest.mark.slow
def test_generate_writes_code_back_and_evaluate_scores_each_token_once(cli, tmp_path):
    (path := tmp_path / "code.txt").write_text(CODE * 100)
    own = {"train__steps": 120, "train__batch_tokens": 256, "train__learning_rate": 0.02}
    attnlab.train(_config(path, model__dropout=0.0, **own), tmp_path / "run")
    model = attnlab.load(tmp_path / "run")
    assert CODE * 2 in model.generate(CODE + "def f(x):\n", max_length=60)

    texts = ["    return 2\n", "if 猫 ", CODE]
    (corpus := tmp_path / "a.jsonl").write_text(
        "".join(json.dumps({"text": x}) + "\n" for x in texts)
    )
    flags = "evaluate", f"--workdir={tmp_path / 'run'}", f"--corpus={corpus}", "--json"
    scores = json.loads(cli(*flags, f"--plot={tmp_path / 'a.svg'}").out)
    assert scores == model.evaluate(corpus)
    losses = [-np.array(one.token_log_probs) for one in model.score(texts)]
    bits = sum(map(sum, losses)) / math.log(2)
    assert (scores["tokens"], scores["unknown_tokens"]) == (sum(map(len, losses)), 0)
    assert scores["bits_per_byte"] == pytest.approx(bits / len("".join(texts).encode()), rel=1e-4)
    assert scores["bits_per_character"] == pytest.approx(bits / len("".join(texts)), rel=1e-4)
    for at, loss in enumerate(scores["loss_by_position"]):
        assert loss == pytest.approx(np.mean([x[at] for x in losses if at < len(x)]), abs=1e-4)
    assert "position in the window" in (tmp_path / "a.svg").read_text()
    short = json.loads(cli(*flags, "--config.data.window=4").out)
    assert len(short["loss_by_position"]) == 4

    (lines := tmp_path / "prompts.txt").write_text("    return\nif x: \n")
    flags = f"--workdir={tmp_path / 'run'}", f"--input={lines}", "--format=jsonl", "--max_length=3"
    found = [json.loads(line)["text"] for line in cli("generate", *flags).lines]
    assert found == model.generate(["    return", "if x: "], max_length=3)
    assert found[0].startswith("    return")


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.zst", "a.parquet", "folder"])
def test_a_row_or_a_file_is_a_document(tmp_path, name):
    rows, path = [{"text": text, "id": at} for at, text in enumerate(MILLS)], tmp_path / name
    if name == "folder":
        path.mkdir()
        for row in rows:
            (path / f"{row['id']}.txt").write_text(row["text"])
    elif name == "a.parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    else:
        with xopen(path, "w") as file:
            file.writelines(json.dumps(row) + "\n" for row in rows)
    train, dev, test, summary = _prepared(_config(path), tmp_path / "run")
    assert train + dev + test == MILLS
    assert summary.documents == len(train) == 54


def test_a_held_out_split_has_a_bound_unless_its_share_is_given(tmp_path, monkeypatch):
    monkeypatch.setattr("attnlab.data.hold_out._MOST_CHARACTERS", 100)
    monkeypatch.setattr(documents, "PIECE_CHARACTERS", 70)
    (path := tmp_path / "a.txt").write_text(CODE * 100)
    (train,), (dev,), (test,), _ = _prepared(_config(path), tmp_path / "a")
    assert 100 <= len(test) <= 125 and train + dev + test == CODE * 100
    assert len(_prepared(_config(path, data__hold_out_share=0.05), tmp_path / "b")[2][0]) >= 260


@pytest.mark.parametrize("paragraphs", [False, True])
def test_a_test_file_among_the_training_files_is_left_out(tmp_path, paragraphs):
    (folder := tmp_path / "d").mkdir()
    (folder / "a.txt").write_text("\n".join(story(30)))
    (folder / "test.txt").write_text("The 猫 is new.")
    config = _config(folder / "*.txt", data__test=folder / "test.txt", data__paragraphs=paragraphs)
    train, _, _, summary = _prepared(config, tmp_path / "run")
    assert summary.left_out == 1
    assert "猫" not in "".join(train)


def test_a_decoder_only_model_asks_what_a_tabbed_text_file_holds(tmp_path):
    own = {"model.encoder.kind": "none", "data.train": write_reversals(tmp_path / "pairs.txt")}
    with pytest.raises(attnlab.UserError, match=r"data\.running_text=False for pairs"):
        attnlab.train(attnlab.load_config("transformer", own), tmp_path / "run")


@pytest.mark.slow
def test_a_pretrained_tokenizer_keeps_its_ids(tmp_path):
    import tokenizers

    (path := tmp_path / "a.txt").write_text("bad cafe\nhead ace bee\n" * 50)
    file = TINY_MODELS / "llama/tokenizer.json"
    attnlab.train(_config(path, data__pretrained_tokenizer=file, train__steps=2), tmp_path / "run")
    model, theirs = attnlab.load(tmp_path / "run"), tokenizers.Tokenizer.from_file(str(file))
    theirs = theirs.compile() if hasattr(theirs, "compile") else theirs
    ids = theirs.encode("bad cafe", add_special_tokens=False).ids
    assert model.tokenize("bad cafe").ids == ids
    assert model.logits("bad cafe").shape == (len(ids), 45)
    with pytest.raises(attnlab.UserError, match="has no effect"):
        attnlab.train(
            _config(path, data__pretrained_tokenizer=file, data__vocab_size=99), tmp_path / "b"
        )
    path.write_text("Letters that it lacks.\n" * 50)
    with pytest.raises(attnlab.UserError, match="does not give"):
        attnlab.train(_config(path, data__pretrained_tokenizer=file), tmp_path / "c")


def test_a_parent_that_read_paragraphs_passes_that_on(tmp_path):
    (path := tmp_path / "a.txt").write_text("\n".join(story(30)))
    own = {"data.train": path, "train.init_from": LSTM_TEXT}
    with set_up(attnlab.load_config("language_model", own), Workdir(tmp_path / "a")) as run:
        assert run.config.data.paragraphs
    with pytest.raises(attnlab.UserError, match=r"data\.paragraphs=True"):
        attnlab.train(
            attnlab.load_config("language_model", own | {"data.paragraphs": False}), tmp_path / "b"
        )
