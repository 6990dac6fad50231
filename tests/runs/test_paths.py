"""Workdirs and corpora under any name that a folder may have."""

import contextlib
import errno
import string
import tempfile
from pathlib import Path

import numpy as np
import pytest

from attnlab.errors import UserError
from attnlab.runs import checkpoints, pytrees
from attnlab.runs.checkpoints import History
from attnlab.runs.workdir import Workdir
from attnlab.runtime.storage import locate, write_atomically
from tests.support import ROOT, read, tiny_flags, write_reversals

ALL_MARKS = string.punctuation.replace("/", "") + " é東[p]%s{0}"
NAMES = ["lr[3e-4]", "a\\b", "a\\", "**", "a?b#c%20", "a.__lock", "caf\udce9", ALL_MARKS]
ARRAYS = {"params": {"w": np.arange(3000, dtype=np.float32)}}


def _loaded(workdir):
    return checkpoints.load_params(workdir, ARRAYS["params"])[1]["w"].tolist()


@pytest.mark.parametrize("name", NAMES, ids=ascii)
def test_a_checkpoint_loads_where_it_was_saved_and_after_a_move(tmp_path, name):
    workdir = Workdir(tmp_path / name / "run")
    checkpoints.save(workdir, History(step=1), ARRAYS)
    assert _loaded(workdir) == list(range(3000))
    assert [path.name for path in tmp_path.iterdir()] == [name]
    moved = workdir.path.rename(tmp_path / "plain")
    assert (moved / "checkpoints/1/params/manifest.ocdbt").is_file()
    assert _loaded(Workdir(moved)) == list(range(3000))


@pytest.mark.parametrize("name", ["lr[3e-4]", "a\\b"])
def test_what_orbax_misplaced_in_earlier_releases_loads(tmp_path, monkeypatch, name):
    workdir = Workdir(tmp_path / name)
    with monkeypatch.context() as patch:
        patch.setattr(pytrees, "_literal_path", contextlib.nullcontext)
        patch.setattr(checkpoints, "_read_back", lambda *arguments: None)
        checkpoints.save(workdir, History(step=1), ARRAYS)
    assert not (workdir.checkpoints / "1/params/manifest.ocdbt").exists()
    assert _loaded(workdir) == list(range(3000))


def test_a_full_temporary_folder_is_not_taken_for_damage(tmp_path, monkeypatch):
    def full(**options):
        raise OSError(errno.ENOSPC, "No space left on device")

    checkpoints.save(workdir := Workdir(tmp_path / "[p]"), History(step=1), ARRAYS)
    monkeypatch.setattr(tempfile, "TemporaryDirectory", full)
    with pytest.raises(UserError, match=r"^Cannot make a temporary link.*TMPDIR"):
        checkpoints.restore(workdir, ARRAYS)


@pytest.mark.parametrize("name", [*NAMES, "a,b+c", "a:b", "~nobody at all", "k=1," * 20], ids=ascii)
def test_corpora_in_such_a_folder(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    write_atomically(Path("lr3/1.tsv"), "what the name matches\tas a pattern\n")
    for file, content in {"1.tsv": "a\tx\n", "2.tsv": "b\ty\n", "s": "a\n", "t": "x\n"}.items():
        write_atomically(Path(name, file), content)
    assert read(f"{name}/*.tsv") == read(f"{name}/1.tsv+{name}/2.tsv") == [("a", "x"), ("b", "y")]
    assert read(f"{name}/s,{name}/t") == [("a", "x")]


def test_a_pattern_in_such_a_folder_of_a_bucket(bucket):
    write_atomically(locate(f"{bucket}/lr[3e-4]/in/1.tsv"), "a\tx\n")
    write_atomically(locate(f"{bucket}/lr3/in/1.tsv"), "b\ty\n")
    assert read(f"{bucket}/lr[3e-4]/*/*.tsv") == read(f"{bucket}/lr[3e-4]/**/1.tsv") == [("a", "x")]


@pytest.mark.slow
def test_training_resuming_translating_and_importing(cli, tmp_path):
    (folder := tmp_path / ALL_MARKS).mkdir()
    write_reversals(folder / "pairs.tsv")
    corpus, run = folder / "*.tsv", folder / "run"
    assert cli(*tiny_flags(corpus, run, train__steps=2)).status == 0
    resumed = cli(*tiny_flags(corpus, run, train__steps=4, train__keep=1))
    assert (resumed.status, "Resuming from step 2" in resumed.err) == (0, True)
    assert cli("translate", f"--workdir={run}", f"--output={folder}/out", stdin="a b\n").status == 0
    assert (folder / "out").read_text().count("\n") == 1
    assert len(list((run / "tensorboard").iterdir())) == 2

    (folder / "t5").symlink_to(ROOT / "tests/fixtures/tiny_t5/tied")
    assert cli("import", f"--model={folder}/t5", f"--workdir={folder}/imported").status == 0
    assert [path.name for path in tmp_path.iterdir()] == [ALL_MARKS]
