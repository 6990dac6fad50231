import gzip
import hashlib
import http.server
import importlib.util
import json
import struct
import sys
import threading

import pytest
import tensorflow_datasets as tfds
from array_record.python.array_record_module import ArrayRecordReader
from tensorflow_datasets.core.utils import gcs_utils

from attnlab.config.layers import override
from attnlab.data.corpora import holds_documents
from attnlab.data.readers import multi30k
from attnlab.errors import UserError
from tests.support import config_of, open_documents, read, tiny_flags

ROWS = [{"fr": f"phrase é {number}", "en": f"sentence {number}"} for number in range(20)]
PAIRS = [(row["fr"], row["en"]) for row in ROWS]


class TinyPairs(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.2.0")
    BUILDER_CONFIGS = (tfds.core.BuilderConfig(name="fr-en"),)

    def _info(self):
        features = tfds.features.Translation(languages=("fr", "en"))
        return multi30k.OfflineInfo(
            builder=self, features=features, supervised_keys=("fr", "en"), disable_shuffling=True
        )

    def _split_generators(self, dl_manager):
        return {"train": self._generate_examples(ROWS), "test": self._generate_examples(ROWS[:3])}

    def _generate_examples(self, rows):
        yield from enumerate(rows)


@pytest.fixture
def prepared(tmp_path):
    builder = TinyPairs(data_dir=tmp_path, file_format="array_record")
    options = tfds.download.DownloadConfig(try_download_gcs=False, num_shards=3)
    builder.download_and_prepare(download_config=options)
    return tmp_path


@pytest.mark.parametrize(
    ("corpus", "pairs"),
    [
        ("tiny_pairs/fr-en:train", PAIRS),
        ("tiny_pairs:train[5:16]", PAIRS[5:16]),
        ("tiny_pairs/fr-en:1.2.0:train[:10%]+test", PAIRS[:2] + PAIRS[:3]),
    ],
)
def test_splits_and_slices_without_tensorflow(prepared, corpus, pairs):
    assert read(f"tfds:{corpus}", tfds_dir=str(prepared)) == pairs
    assert "tensorflow" not in sys.modules


def test_languages_choose_the_direction(prepared, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(prepared))
    assert read("tfds:tiny_pairs:test", source_lang="en") == [pair[::-1] for pair in PAIRS[:3]]


def test_data_prepared_as_tfrecords(prepared):
    folder = prepared / "tiny_pairs/fr-en/1.2.0"
    for path in list(folder.glob("*.array_record-*")):
        records = ArrayRecordReader(str(path)).read_all()
        framed = b"".join(struct.pack("<QI", len(one), 0) + one + bytes(4) for one in records)
        path.with_name(path.name.replace("array_record", "tfrecord")).write_bytes(framed)
        path.unlink()
    info = json.loads((folder / "dataset_info.json").read_text()) | {"fileFormat": "tfrecord"}
    (folder / "dataset_info.json").write_text(json.dumps(info))
    assert read("tfds:tiny_pairs:train[5:16]", tfds_dir=str(prepared)) == PAIRS[5:16]
    next(folder.glob("*-train.tfrecord-00001*")).write_bytes(b"")
    with pytest.raises(UserError, match=r"00001-of-00003 is cut short"):
        read("tfds:tiny_pairs:train", tfds_dir=str(prepared))


def test_rows_as_documents(prepared):
    corpus, data = "tfds:tiny_pairs:test", override(config_of().data, {"tfds_dir": str(prepared)})
    assert holds_documents(corpus, data) is False
    with pytest.raises(UserError, match="tiny_pairs:test, row 1: has no column 'text'"):
        next(open_documents(corpus, data))
    documents = open_documents(corpus, override(data, {"target_column": "fr"}))
    assert list(map("".join, documents)) == [row["fr"] for row in ROWS[:3]]


@pytest.mark.parametrize("name", ["lr[3e-4]", "a\\b*", "a,b@2 #%?"])
def test_a_folder_with_punctuation(tmp_path, cli, name):
    corpus, folder = "tfds:tiny_pairs/fr-en:train", str(tmp_path / name)
    assert cli("prepare", *tiny_flags(corpus, tmp_path / "run", data__tfds_dir=folder)[1:]).lines
    assert read(corpus, tfds_dir=folder) == PAIRS


@pytest.mark.parametrize(
    ("corpus", "message"),
    [
        ("tfds:tiny_pairs:dev", "Its splits: .*train"),
        ("tfds:tiny_pairs:train[x]", "no split or slice"),
        ("tfds:tiny_pairs", "needs a split"),
        ("tfds:absent/de-en:train", "absent/de-en is not prepared.*attnlab prepare"),
    ],
)
def test_mistakes(prepared, corpus, message):
    with pytest.raises(UserError, match=message):
        read(corpus, tfds_dir=str(prepared))


def test_a_damaged_shard_is_refused(prepared):
    next(prepared.rglob("*-train.array_record-00001*")).write_bytes(b"damaged")
    with pytest.raises(UserError, match="prepare it again"):
        read("tfds:tiny_pairs:train", tfds_dir=str(prepared))


class PlainPairs(TinyPairs):
    """Like TFDS's own data sets, it does nothing to keep TFDS from looking in the cloud."""

    def _info(self):
        features = tfds.features.Translation(languages=("fr", "en"))
        return self.dataset_info_from_configs(
            features=features, supervised_keys=("fr", "en"), disable_shuffling=True
        )

    def _split_generators(self, dl_manager):
        if self.builder_config.name == "archive":
            tfds.core.utils.lazy_imports_utils.tensorflow.io.gfile.exists("archive.tgz")
        return super()._split_generators(dl_manager)

    BUILDER_CONFIGS = tuple(tfds.core.BuilderConfig(name=name) for name in ("fr-en", "archive"))


@pytest.mark.parametrize("place", ["disk", "bucket"])
def test_only_the_prepare_command_prepares_a_data_set(tmp_path, cli, monkeypatch, bucket, place):
    looked_up = []
    monkeypatch.setattr(gcs_utils, "_is_gcs_disabled", False)  # as in TFDS 4.9.9
    monkeypatch.setattr(gcs_utils, "exists", looked_up.append)
    folder = f"{bucket if place == 'bucket' else tmp_path}/tfds"
    flags = tiny_flags("tfds:plain_pairs/fr-en:train", tmp_path / "run", data__tfds_dir=folder)
    assert "attnlab prepare" in cli(*flags).refusal
    outcome = cli("prepare", *flags[1:])
    assert "phrase é 0" in "".join(outcome.lines)
    assert "Downloading" not in outcome.out
    assert read("tfds:plain_pairs/fr-en:train", tfds_dir=folder) == PAIRS
    assert list(tmp_path.rglob("*.array_record-*")) or place == "bucket"
    assert not looked_up


@pytest.mark.skipif(importlib.util.find_spec("tensorflow"), reason="TensorFlow is installed")
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("plain_pairs/archive", "tensorflow-cpu"),
        ("wmt14_translate/de-en", "tensorflow-cpu"),
        ("no_such_pairs", "Cannot prepare no_such_pairs"),
        ("someone:pairs", "Cannot prepare someone:pairs"),
    ],
)
def test_a_data_set_that_cannot_be_prepared(tmp_path, cli, name, message):
    flags = tiny_flags(f"tfds:{name}:train", tmp_path / "run", data__tfds_dir=tmp_path / "tfds")
    outcome = cli("prepare", *flags[1:])
    assert message in outcome.refusal
    assert not outcome.out


@pytest.fixture
def mirror(monkeypatch):
    """Serves small stand-ins for Multi30k's files on loopback, and returns them."""
    files = {
        name: gzip.compress("".join(f"{name[:-3]} {n}\n" for n in range(5)).encode())
        for name in multi30k.FILES
    }
    sizes = {name: len(one) for name, one in files.items()}
    hashes = {name: hashlib.sha256(one).hexdigest() for name, one in files.items()}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if (name := self.path.lstrip("/")) not in files:
                return self.send_error(404)
            self.send_response(200)
            self.send_header("Content-Length", str(sizes[name]))
            self.end_headers()
            return self.wfile.write(files[name])

        def log_message(self, *arguments):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        monkeypatch.setattr(multi30k, "FILES", hashes)
        monkeypatch.setattr(multi30k, "URL", f"http://127.0.0.1:{server.server_port}/")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield files
        server.shutdown()


@pytest.mark.slow
def test_the_multi30k_preset_downloads_once_and_trains(mirror, tmp_path, cli, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    flags = tiny_flags("multi30k:train", tmp_path / "run", train__steps=2)
    outcome = cli("--config=multi30k", *flags[1:])
    assert outcome.lines[0].startswith("test set, 5 items")
    mirror.clear()
    assert read("multi30k:val") == [(f"val.de {n}", f"val.en {n}") for n in range(5)]


def test_multi30k_from_files_on_disk(mirror, tmp_path):
    while mirror:
        name, content = mirror.popitem()
        (tmp_path / name).write_bytes(content)
    pairs = read("multi30k:train[:1]", tfds_dir=str(tmp_path / "tfds"), download_dir=str(tmp_path))
    assert pairs == [("train.de 0", "train.en 0")]


def test_multi30k_in_a_bucket_avoids_tensorflow(mirror, bucket, monkeypatch):
    monkeypatch.setattr("etils.epath.gpath._is_tf_installed", lambda: True)
    monkeypatch.setattr("etils.epath.gpath._is_zonal_gcs_bucket", lambda name: False)  # asks Google
    assert len(read("multi30k:train", tfds_dir=f"{bucket}/tfds")) == 5
    mirror.clear()
    assert read("multi30k:val[4:]", tfds_dir=f"{bucket}/tfds") == [("val.de 4", "val.en 4")]


@pytest.mark.parametrize(
    ("change", "cause"),
    [(None, "Not Found"), (lambda x: x[:9], "Incomplete"), (lambda x: x[::-1], "wrong checksum")],
)
def test_a_failed_download_points_to_local_files_and_keeps_nothing(mirror, tmp_path, change, cause):
    content = mirror.pop("val.en.gz")
    if change:
        mirror["val.en.gz"] = change(content)
    with pytest.raises(UserError, match=rf"val\.en\.gz.*{cause}.*data\.download_dir"):
        read("multi30k:train", tfds_dir=str(tmp_path))
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
    mirror["val.en.gz"] = content
    assert len(read("multi30k:train", tfds_dir=str(tmp_path))) == 5
