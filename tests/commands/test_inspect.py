import types

import jax
import numpy as np
import pytest

from attnlab.inference import compiled
from tests.support import LSTM, NO_ATTENTION, TRANSFORMER, model


def test_every_format_in_one_run(cli, tmp_path):
    starts = {
        "png": b"\x89PNG",
        "svg": b"<?xml",
        "pdf": b"%PDF",
        "html": b"<!DOCTYPE",
        "npz": b"PK",
    }
    outputs = [f"--output={tmp_path}/a.{suffix}" for suffix in starts]
    assert cli("inspect", f"--workdir={TRANSFORMER}", *outputs, stdin="\na b c\n").lines == []
    for suffix, start in starts.items():
        assert (tmp_path / f"a.{suffix}").read_bytes().startswith(start)
    assert "▁c" in (tmp_path / "a.svg").read_text()
    arrays = np.load(tmp_path / "a.npz")  # refuses pickles
    assert arrays["targets"].tolist() == ["", "c b a"]
    assert arrays["source_tokens_1"].tolist() == ["▁a", "▁b", "▁c", "</s>"]
    for kind, weights in model(TRANSFORMER).attention("a b c").weights.items():
        np.testing.assert_allclose(arrays[f"{kind}_1"], weights, atol=1e-5)


def test_alignments_and_entropy_for_given_targets(cli, tmp_path):
    (corpus := tmp_path / "a.tsv").write_text("a b c d\td c b a\ne f g\tg\n")
    flags = "inspect", f"--workdir={LSTM}", f"--corpus={corpus}"
    wanted = model(LSTM).attention(["a b c d", "e f g"], ["d c b a", "g"])
    assert cli(*flags, "--alignments").lines == [sentence.pharaoh() for sentence in wanted]
    assert cli(*flags, "--alignments", "--line=2").lines == [wanted[1].pharaoh()]
    _, row = cli(*flags, "--entropy").lines
    mean = (5 * wanted[0].entropy() + 2 * wanted[1].entropy()).item() / 7
    assert row.startswith("cross\t0\t0\t")
    assert float(row.split()[-1]) == pytest.approx(mean, abs=1e-3)


@pytest.mark.parametrize(
    ("workdir", "flag", "message"),
    [
        (NO_ATTENTION, "--line=1", "has no attention"),
        (LSTM, "--kind=encoder", "no encoder attention"),
        (LSTM, "--head=3", "no head 3"),
        (LSTM, "--line=2", "no line 2"),
        (LSTM, f"--workdir={TRANSFORMER}", "ensemble"),
    ],
)
def test_what_is_not_there_is_said(cli, tmp_path, workdir, flag, message):
    outcome = cli(
        "inspect", f"--workdir={workdir}", f"--output={tmp_path}/a.png", flag, stdin="a b c\n"
    )
    assert message in outcome.refusal
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("command", ["inspect", "align", "score", "evaluate"])
def test_weights_and_scores_get_the_highest_precision_on_an_accelerator(
    cli, tmp_path, monkeypatch, command
):
    precisions, compile_function = {}, compiled.compile_function

    def noting(function, graphs, mesh, dtype, precision, **static):
        precisions[function] = precision
        return compile_function(function, graphs, mesh, dtype, "default", **static)

    as_on_a_gpu = types.SimpleNamespace(**vars(jax) | {"default_backend": lambda: "gpu"})
    monkeypatch.setattr(compiled, "jax", as_on_a_gpu)
    monkeypatch.setattr(compiled, "compile_function", noting)
    (pairs := tmp_path / "pairs.tsv").write_text("a b c\tc b a\n")
    flag = f"--output={tmp_path}/a.npz" if command == "inspect" else f"--corpus={pairs}"
    assert cli(command, f"--workdir={TRANSFORMER}", flag, stdin="a b c\n").status == 0
    function = compiled.attend_rows if command in ("inspect", "align") else compiled.state_rows
    assert precisions[function] == "highest"
