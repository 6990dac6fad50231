import jax
import pytest

from attnlab.commands.flags import COMMANDS
from tests.support import LSTM, write_reversals


@pytest.mark.parametrize("command", COMMANDS)
def test_help(cli, command):
    assert f"  {command} " in cli("--help").out
    flag = "  --distributed" if command == "check" else "  --workdir"
    assert flag in cli(command, "--help").lines


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("transalte", "Did you mean translate"),
        ("--config=transfomer", "Did you mean transformer"),
        ("--config=transformer", "needs your corpus"),
        ("--train.steps=5", "Did you mean --config.train.steps"),
        ("--config.train.stepz=5", "Did you mean train.steps"),
        ("--config.train.steps=many --config=rnn", "must be a whole number"),
        ("--config.model.attention.heads=5", "5 heads do not divide 64"),
        ("--config.model.attention.score=cosine", "no score called 'cosine'"),
        (
            "--config=rnn --config.model.attention.score=dot --config.model.encoder.features=8",
            "one size",
        ),
        ("--config.data.train=absent.de,absent.en", "no file absent.de"),
        ("--config.data.train=long.txt,short.txt", "60 lines but short.txt has 59"),
        ("--config.data.vocab_size=1e9", "at most 1000000"),
        ("--config.data.train=pairs.tsv --config.data.max_length=2", "Every pair is longer"),
        ("--config.train.init_from=absent", "absent does not exist"),
        ("--config.train.init_from=LSTM --config.model.dropuot=0", "Did you mean model.dropout"),
        ("--config.model.decoder.layers=10000", "at most 512"),
        ("--config.data.train=pairs.tsv --config.model.features=1e6", "Make the model smaller"),
        ("--config.model.decoder.mixers=attention,atention", "no mixer called 'atention'"),
        ("--config.model.decoder.mixers=attention,attention,attention", "only 2 layers"),
        ("--config.train.optimizer=sgd", "no optimizer called 'sgd'"),
        ("--config.data.train=reverse/9-2:train", "no valid size"),
        ("--config.data.running_text", "model.encoder.kind=none"),
        ("translate", "--workdir"),
        ("translate --workdir=LSTM --source_column=de", "--input"),
        ("inspect --workdir=LSTM --corpus=long.txt,short.txt --line=1 --alignments", "60 lines"),
        ("translate --workdir=absent", "absent does not exist"),
        ("translate --workdir=.", "no attnlab workdir"),
        ("translate --workdir=LSTM --beam=2", "Did you mean --beam_size"),
        ("translate --workdir=LSTM --beam_size=1000", "at most 100"),
        ("translate --workdir=LSTM --batch_size=0", "batch_size"),
        ("translate --workdir=LSTM --format=xml", "text|jsonl"),
        ("translate --workdir=LSTM --input=absent.txt", "no file absent.txt"),
        ("translate --workdir=LSTM --output=.", "is a folder"),
        ("translate --workdir=LSTM --checkpoint=7", "no checkpoint 7"),
        ("translate --workdir=LSTM --average=9", "Cannot average 9"),
        ("translate --workdir=LSTM stray", "Unexpected argument"),
        ("score --workdir=LSTM", "--corpus"),
        ("score --workdir=LSTM --corpus=long.txt,short.txt", "60 lines"),
        ("inspect --workdir=LSTM", "--output"),
        ("inspect --workdir=LSTM --output=a.gif", ".npz"),
        ("import", "--model"),
    ],
)
def test_a_mistake_gets_one_message_before_anything_is_compiled(
    cli, tmp_path, monkeypatch, arguments, message
):
    monkeypatch.chdir(tmp_path)
    write_reversals(tmp_path / "pairs.tsv")
    (tmp_path / "long.txt").write_text("a b\n" * 60)
    (tmp_path / "short.txt").write_text("b a\n" * 59)
    monkeypatch.setattr(jax, "shard_map", None)  # which every compiled program of ours goes through
    outcome = cli(*(word.replace("LSTM", str(LSTM)) for word in arguments.split()))
    assert message in outcome.refusal
    assert not outcome.out
