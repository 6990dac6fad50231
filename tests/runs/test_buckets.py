"""Everything that the commands read and write may be in a bucket."""

import errno
import gzip
import io
import json
import sys
import time
import zipfile

import numpy as np
import openpyxl
import pytest
from etils import epath
from etils.epath import gpath

import attnlab
from attnlab.errors import UserError
from attnlab.runs import checkpoints, locks
from attnlab.runs.checkpoints import History
from attnlab.runs.metrics_log import read_metrics
from attnlab.runs.workdir import Workdir
from attnlab.runtime import storage
from attnlab.runtime.storage import copy_file, files_under, locate, write_atomically
from tests.support import (
    ROOT,
    TRANSFORMER,
    assert_identical,
    read,
    stored_params,
    tiny_flags,
    write_reversals,
)


def _upload(folder, address):
    for name in files_under(folder):
        copy_file(folder / name, locate(address) / name)
    return address


@pytest.mark.slow
def test_a_run_in_a_bucket_equals_one_on_a_disk(cli, bucket, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    corpus, remote = write_reversals(tmp_path / "pairs.tsv", longest=2), f"{bucket}/my run [1]"
    copy_file(corpus, locate(f"{bucket}/pairs.tsv"))
    copy_file(TRANSFORMER / "tokenizers/shared.model", locate(f"{bucket}/own.model"))
    write_atomically(locate(f"{bucket}/plugin.py"), "")
    options = {
        "data__tokenizer": "sentencepiece",
        "data__sentencepiece_model": f"{bucket}/own.model",
        "plugins": f"{bucket}/plugin.py",
        "train__keep": 1,
    }
    flags = tiny_flags(f"{bucket}/pairs.tsv", remote, **options)
    assert cli(*flags, "--config.train.max_minutes=1e-9").status == 0
    resumed = cli(*flags, "--config.train.max_minutes=0")
    assert resumed.status == 0, resumed.err
    assert "Reusing the prepared data" in resumed.err
    assert "Resuming from step 1" in resumed.err
    assert [path.name for path in tmp_path.iterdir()] == ["pairs.tsv"]

    assert cli(*tiny_flags(corpus, "local", **options)).status == 0
    assert_identical(stored_params(remote), stored_params("local"))
    rows = read_metrics(Workdir(remote))
    assert [row["step"] for row in rows if row["split"] == "train"] == [1, 2, 3, 4, 5, 6]
    names = files_under(locate(remote))
    folders = {name.split("/")[1] for name in names if name.startswith("checkpoints/")}
    assert folders == set(map(str, Workdir(remote).steps()))
    assert {name.partition("/")[0] for name in names} == {
        path.name for path in (tmp_path / "local").glob("[!.]*")
    }


def test_using_a_model_in_a_bucket(cli, bucket):
    workdir = f"--workdir={_upload(TRANSFORMER, f'{bucket}/run')}"
    source, target = f"{bucket}/in.txt.gz", f"{bucket}/out/put.txt"
    write_atomically(locate(source), gzip.compress(b"a b c\nd e f g\n"))
    assert cli("translate", workdir, f"--input={source}", f"--output={target}").status == 0
    assert locate(target).read_text() == "c b a\ng f e d\n"
    scored = cli("evaluate", workdir, f"--corpus={source},{target}", "--json")
    assert json.loads(scored.out)["sequence_error_rate"] == 0
    assert cli("inspect", workdir, f"--input={source}", f"--output={bucket}/a.npz").status == 0
    assert len(np.load(io.BytesIO(locate(f"{bucket}/a.npz").read_bytes()))["sources"]) == 2
    lost = cli("translate", workdir, f"--input={source}", "--output=gs://forbidden/out.txt")
    assert "access to the bucket" in lost.refusal
    same = cli("translate", workdir, f"--input={target}", f"--output={target}")
    assert "also the input" in same.refusal


def test_archives_workbooks_and_configs_in_a_bucket(bucket):
    book, content, archive = openpyxl.Workbook(), io.BytesIO(), io.BytesIO()
    book.active.append(["ein Hund", "a dog"])
    book.save(content)
    with zipfile.ZipFile(archive, "w") as file:
        file.writestr("pairs.csv", "ein Hund,a dog\n")
    for name, stream in {"a.xlsx": content, "a.zip": archive}.items():
        write_atomically(locate(f"{bucket}/{name}"), stream.getvalue())
        assert read(f"{bucket}/{name}") == [("ein Hund", "a dog")]
    copy_file(ROOT / "configs/rnn.py", locate(f"{bucket}/mine.py"))
    assert attnlab.load_config(f"{bucket}/mine.py").model.encoder.kind == "lstm"


def test_importing_from_a_bucket_into_one(cli, bucket):
    model = _upload(ROOT / "tests/fixtures/tiny_t5/tied", f"{bucket}/t5")
    assert cli("import", f"--model={model}", f"--workdir={bucket}/run").status == 0
    assert Workdir(f"{bucket}/run").steps() == [0]


def test_a_cut_upload_never_counts_and_damage_is_set_aside(bucket, monkeypatch):
    workdir, arrays = Workdir(f"{bucket}/run"), {"params": {"w": np.arange(9.0, dtype="f")}}
    checkpoints.save(workdir, History(step=1), arrays)
    count, uploads = len(files_under(workdir.checkpoints)), []

    def cut(source, target):
        if len(uploads) == count // 2:
            raise OSError("Connection reset")
        uploads.append(copy_file(source, target))

    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"reset. .* 1 is intact"):
        patch.setattr(storage, "copy_file", cut)
        checkpoints.save(workdir, History(step=2), arrays)
    assert workdir.steps() == [1]
    checkpoints.save(workdir, History(step=3), arrays)
    assert not files_under(workdir.checkpoints / "2")

    storage.remove_folder(workdir.checkpoints / "3/params")
    assert checkpoints.restore(workdir, arrays)[0].step == 1
    assert workdir.steps() == [1]
    assert files_under(workdir.checkpoints / "3.damaged")


def test_the_lock_of_a_bucket(bucket, monkeypatch):
    monkeypatch.setattr(locks, "_BEAT_SECONDS", 0.05)
    first, second = Workdir(f"{bucket}/run"), Workdir(f"{bucket}/run")
    write_atomically(first.path / ".lock", "a dead trainer's")
    with first.locked():
        with pytest.raises(UserError, match="Another process"), second.locked():
            pass
        first.require_lock()
    assert not (first.path / ".lock").exists()

    monkeypatch.setattr(locks, "_BEAT_SECONDS", 60)
    with first.locked():  # stalls, and another takes over
        write_atomically(first.path / ".lock", f"another's {time.time()}")
        with pytest.raises(UserError, match="Another process"):
            checkpoints.save(first, History(), {"params": {"w": np.ones(1)}})
    assert (first.path / ".lock").exists()


@pytest.mark.parametrize(
    ("corpus", "workdir", "message"),
    [
        ("gs://bucket/none.tsv", "gs://bucket/run", "There is no file gs://bucket/none.tsv"),
        ("copy:train", "gs://absent/run", "No such bucket"),
        ("copy:train", "gs://forbidden/run", "gcloud auth application-default login"),
        ("copy:train", "gs://private/run", "Forbidden"),
        ("gs://private/a.tsv", "gs://bucket/run", "Forbidden"),
        ("copy:train", "s3://bucket/run", "gs://BUCKET/NAME"),
        ("https://example.org/a.tsv", "gs://bucket/run", "gs://BUCKET/NAME"),
    ],
)
def test_mistakes(cli, bucket, corpus, workdir, message):
    assert message in cli(*tiny_flags(corpus, workdir)).refusal
    assert not files_under(locate(bucket))


def test_an_empty_bucket_exists_and_a_refused_one_is_not_called_absent(cli, bucket):
    assert locate(bucket).exists()
    assert not locate("gs://absent").exists()
    assert "is no attnlab workdir" in cli("translate", f"--workdir={bucket}").refusal
    for name in ("forbidden", "private"):
        assert "access to the bucket" in cli("translate", f"--workdir=gs://{name}/run").refusal


def test_an_installed_tensorflow_is_not_used(bucket, monkeypatch):
    monkeypatch.setattr(gpath, "_is_tf_installed", lambda: True)
    monkeypatch.setattr(gpath, "_is_zonal_gcs_bucket", lambda name: False)  # it would ask Google
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    assert attnlab.load(_upload(TRANSFORMER, f"{bucket}/run")).translate("a b c") == "c b a"
    with storage.without_tensorflow():
        assert epath.Path(f"{bucket}/run/config.json").exists()
    with pytest.raises(ImportError, match="TensorFlow"):  # the user's own paths are as they were
        epath.Path(f"{bucket}/run/config.json").exists()


def test_errors_name_the_path_that_the_user_knows(bucket, tmp_path):
    def failure(job, *arguments):
        with pytest.raises(OSError) as caught:
            job(*arguments)
        return caught.value.errno, caught.value.filename

    def stage(folder, job):
        with storage.staged(folder) as local:
            job(local)

    def fill(local):
        raise OSError(errno.ENOSPC, "No space left on device")

    (file := tmp_path / "file").touch()
    (folder := tmp_path / "folder").mkdir()
    absent, remote = locate("gs://absent/a"), locate(f"{bucket}/a")
    assert failure(write_atomically, folder, "") == (errno.EISDIR, str(folder))
    assert failure(write_atomically, absent, "") == (errno.ENOENT, "gs://absent/a")
    assert failure(copy_file, file, absent) == (errno.ENOENT, "gs://absent/a")
    assert failure(copy_file, remote, tmp_path / "copy") == (errno.ENOENT, str(remote))
    for place in (folder, remote):
        assert failure(stage, place, fill) == (errno.ENOSPC, str(place))
        assert failure(stage, place, lambda local: (local / "a/b").touch())[1] == str(place)
        assert failure(stage, place, lambda _: (file / "corpus").open())[1] == str(file / "corpus")
