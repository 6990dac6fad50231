"""Multi30k (Elliott, Frank, Sima'an and Specia, 2016) as a TFDS data set."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import ClassVar

import pooch
import tensorflow_datasets as tfds

from attnlab.data.readers.text import open_binary, read_lines
from attnlab.errors import UserError, first_line
from attnlab.runtime.storage import locate

NAME = "multi30k"
URL = "https://raw.githubusercontent.com/multi30k/dataset/master/data/task1/raw/"
_SPLITS = ("train", "val", "test_2016_flickr")
_LANGUAGES = ("de", "en")
FILES = {  # with their SHA-256
    "train.de.gz": "726e39b2fa9eb9ffb6dc763fb35a179f80fae06ffc5d28b6ace5faa883de28a6",
    "train.en.gz": "d79cfa999dd4c51d2cb42499b6796d5a882c3a8a961923c25a898c90f8bbd56f",
    "val.de.gz": "f0cba2f995189cf5770f29a8a9a537a3ad3f51657ad873405082ff6863a5e75a",
    "val.en.gz": "14f7d25ddd868909a9213e361768460edcacdd6ab9d1e77b92560dc10c10dc28",
    "test_2016_flickr.de.gz": "9204244e408ccb38d2a55cfcd344df15005fc42a07a6e55ca6c52b6ababb8cc8",
    "test_2016_flickr.en.gz": "611d361c6334bc7246101d48097c13cf5c4413c5befc793cc629934359d532d9",
}


class OfflineInfo(tfds.core.DatasetInfo):
    def initialize_from_bucket(self) -> None:
        """TFDS would look the data set up in Google Cloud Storage."""


class Multi30k(tfds.core.GeneratorBasedBuilder):
    """German and English captions of Flickr photographs, in the order of their files."""

    VERSION = tfds.core.Version("1.0.0")
    RELEASE_NOTES: ClassVar = {"1.0.0": "Task 1, raw."}

    def __init__(self, *, download_dir: str = "", **settings: object) -> None:
        """`download_dir` is a folder that holds the files already, or a mirror's address."""
        self._origin = download_dir or URL
        super().__init__(**settings)

    def _info(self) -> tfds.core.DatasetInfo:
        return OfflineInfo(
            builder=self,
            description=self.__doc__,
            features=tfds.features.Translation(languages=_LANGUAGES),
            supervised_keys=_LANGUAGES,
            homepage="https://github.com/multi30k/dataset",
            citation=__doc__,
            disable_shuffling=True,
        )

    def _split_generators(
        self, dl_manager: object
    ) -> dict[str, Iterator[tuple[int, dict[str, str]]]]:
        # TFDS's own downloader has no time-out, and keeps the parts of a download that failed.
        lines = {name: _fetch_lines(self._origin, name) for name in FILES}
        return {
            split: self._generate_examples([lines[f"{split}.{code}.gz"] for code in _LANGUAGES])
            for split in _SPLITS
        }

    def _generate_examples(self, sides: list[list[str]]) -> Iterator[tuple[int, dict[str, str]]]:
        for number, texts in enumerate(zip(*sides, strict=True)):
            yield number, dict(zip(_LANGUAGES, texts, strict=True))


def _fetch_lines(origin: str, name: str) -> list[str]:
    place = f"{origin.rstrip('/')}/{name}"
    is_url = origin.startswith(("http://", "https://"))
    downloader = pooch.HTTPDownloader(timeout=30) if is_url else _copy
    pooch.get_logger().setLevel("WARNING")
    with tempfile.TemporaryDirectory() as folder:
        try:
            path = pooch.retrieve(place, FILES[name], name, folder, downloader=downloader)
        except (OSError, ValueError) as error:
            cause = "wrong checksum" if "SHA256" in str(error) else first_line(error)
            raise UserError(
                f"Cannot get {place} ({cause}). To use local files, put {', '.join(FILES)} from "
                f"{URL} into a folder, and add --config.data.download_dir=FOLDER."
            ) from None
        return list(read_lines(Path(path)))


def _copy(place: str, target: str, _: object) -> None:
    with open_binary(locate(place)) as file:
        Path(target).write_bytes(file.read())
