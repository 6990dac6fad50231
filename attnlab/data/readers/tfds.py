"""Text pairs from TensorFlow Datasets, which are read without TensorFlow."""

import contextlib
import importlib.util
import io
import itertools
import logging
import os
import re
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import tensorflow_datasets as tfds
from ml_collections import ConfigDict
from tensorflow_datasets.core import read_only_builder, visibility
from tensorflow_datasets.core.utils import gcs_utils
from tensorflow_datasets.core.utils.shard_utils import FileInstruction

from attnlab.batch import in_chunks
from attnlab.config.layers import override
from attnlab.data.readers import multi30k
from attnlab.data.readers.formats import Record, Records
from attnlab.data.readers.tables import Table, open_records
from attnlab.errors import UserError, first_line
from attnlab.runtime.storage import is_remote, local_copy, locate, staged, without_tensorflow

log = logging.getLogger(__name__)

_SPLIT = r"\w+(?:\[[^\]]*\])?"
_CORPUS = re.compile(rf"tfds:(.+?):({_SPLIT}(?:\+{_SPLIT})*)")
_READ_AT_ONCE = 4096


def open_tfds(corpus: str, data: ConfigDict, sides: Sequence[str]) -> Table:
    records, keys = tfds_records(corpus, data)
    unset = not any(data[f"{side}_{key}"] for side in sides for key in ("lang", "column"))
    if unset and keys and all(isinstance(key, str) for key in keys):
        data = override(data, {"source_column": keys[0], "target_column": keys[1]})
    return open_records(records, data, sides)


def tfds_records(corpus: str, data: ConfigDict) -> tuple[Records, Sequence[object] | None]:
    """Returns a TFDS split's rows, and the data set's supervised keys."""
    name, split = _name_and_split(corpus)
    if name == multi30k.NAME:  # it is small and needs no TensorFlow, so any command prepares it
        prepare_tfds(corpus, data)
    if (builder := _find(name, data)) is None:
        raise UserError(
            f"{name} is not prepared in {_data_dir(data)}. Point data.tfds_dir to its folder, or "
            f"run `attnlab prepare` with a config whose data.train, dev or test is {corpus}."
        )
    try:
        parts = builder.info.splits[split].file_instructions
    except (KeyError, ValueError, AssertionError) as error:
        splits = ", ".join(builder.info.splits)
        raise UserError(f"{name} has no split or slice {split}. Its splits: {splits}.") from error
    records = Records(corpus, lambda: _records(corpus, builder, parts), "row")
    return records, builder.info.supervised_keys


def prepare_tfds(corpus: str, data: ConfigDict) -> None:
    """Downloads and prepares a data set, unless it is prepared already.

    This may import TensorFlow, which takes the GPU's memory: a training process must not call it.
    """
    name, _ = _name_and_split(corpus)
    if _find(name, data) is not None:
        return
    log.info("Downloading and preparing %s in %s.", name, _data_dir(data))
    # try_download_gcs does not cover TFDS's look-ups of metadata and of community data sets.
    gcs_utils._is_gcs_disabled = True
    visibility.set_availables([visibility.DatasetType.TFDS_PUBLIC])
    multi30k_options = {"download_dir": data.download_dir} if name == multi30k.NAME else {}
    notes = (
        io.StringIO() if multi30k_options else sys.stderr
    )  # Multi30k is too quick for progress bars
    try:
        if name.startswith("wmt") and not importlib.util.find_spec("tensorflow"):
            raise ModuleNotFoundError(name="tensorflow")  # now, not after gigabytes of downloads
        with (
            staged(_data_dir(data), last="dataset_info.json") as folder,
            tempfile.TemporaryDirectory() as scratch,
            contextlib.redirect_stdout(notes),
            contextlib.redirect_stderr(notes),
        ):
            builder = tfds.builder(
                name, data_dir=str(folder), file_format="array_record", **multi30k_options
            )
            builder.download_and_prepare(
                download_dir=scratch if is_remote(folder_name(data)) else None,
                download_config=tfds.download.DownloadConfig(try_download_gcs=False),
            )
    except UserError:
        raise
    except ImportError as error:
        missing = (error.name or first_line(error)).partition(".")[0]
        raise UserError(
            f"Preparing {name} needs {missing}, which training does not. Make a second environment "
            f"with attnlab and {missing.replace('tensorflow', 'tensorflow-cpu')}, and repeat this "
            f"command there."
        ) from error
    except Exception as error:  # a data set's own code may raise anything
        raise UserError(
            f"Cannot prepare {name} ({first_line(error)}). Check the name and the network, or "
            f"point data.tfds_dir to a folder where it is prepared."
        ) from error


def prepared_files(corpus: str, data: ConfigDict) -> list[Path]:
    """Lists the files that hold the split, if it has been prepared."""
    name, split = _name_and_split(corpus)
    builder = _find(name, data)
    try:
        parts = builder.info.splits[split].file_instructions if builder else []
    except (KeyError, ValueError, AssertionError):
        return []
    return [locate(str(part.filename)) for part in parts]


def _name_and_split(corpus: str) -> tuple[str, str]:
    match = _CORPUS.fullmatch(corpus if corpus.startswith("tfds:") else f"tfds:{corpus}")
    if not match:
        raise UserError(
            f"{corpus} needs a split, as in tfds:wmt14_translate/de-en:train[:10%] or multi30k:val."
        )
    return match[1], match[2]


def folder_name(data: ConfigDict) -> str:
    return data.tfds_dir or os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets"


def _data_dir(data: ConfigDict) -> Path:
    folder = folder_name(data)
    return locate(folder) if is_remote(folder) else locate(folder).resolve()


def _find(name: str, data: ConfigDict) -> tfds.core.DatasetBuilder | None:
    """Loads a prepared data set from its files alone, since its code may import TensorFlow."""
    try:
        with without_tensorflow():
            return read_only_builder.builder_from_files(name, data_dir=str(_data_dir(data)))
    except tfds.core.registered.DatasetNotFoundError:
        return None
    except UserError:
        raise
    except Exception as error:
        raise _unreadable(name, error) from error


def _records(
    corpus: str, builder: tfds.core.DatasetBuilder, parts: Sequence[FileInstruction]
) -> Iterator[Record]:
    file_format, features = (
        builder.info.file_format or tfds.core.FileFormat.TFRECORD,
        builder.info.features,
    )
    if file_format.value not in _READERS:
        raise UserError(
            f"{corpus} is stored as {file_format.value}. Use --file_format=array_record."
        )
    stored = (raw for part in parts for raw in _read_part(part, file_format.value))
    try:
        for number, raw in enumerate(stored, start=1):
            yield number, features.deserialize_example_np(raw)
    except Exception as error:
        raise _unreadable(corpus, error) from error


def _read_part(part: FileInstruction, file_format: str) -> Iterator[bytes]:
    with local_copy(locate(str(part.filename))) as path:
        count = 0
        for record in _READERS[file_format](path, part.skip, part.take):
            count += 1
            yield record
    if count < part.take:
        raise EOFError(f"{part.filename} is cut short")


def _array_records(path: Path, skip: int, take: int) -> Iterator[bytes]:
    from array_record.python.array_record_module import ArrayRecordReader

    reader = ArrayRecordReader(str(path))
    try:
        for indices in in_chunks(range(skip, skip + take), _READ_AT_ONCE):
            yield from reader.read(indices[0], indices[-1] + 1)
    finally:
        if reader.ok():
            reader.close()


def read_tfrecords(path: Path, skip: int, take: int) -> Iterator[bytes]:
    """Reads TFDS's default format, which TFDS itself reads only through TensorFlow."""
    from tfrecord.reader import tfrecord_iterator  # imports PyTorch, where that is installed

    yield from map(bytes, itertools.islice(tfrecord_iterator(str(path)), skip, skip + take))


_READERS = {"array_record": _array_records, "tfrecord": read_tfrecords}


def _unreadable(name: str, error: Exception) -> UserError:
    return UserError(
        f"Cannot read {name} ({first_line(error)}). Check the name, or prepare it again."
    )
