"""Paths in Google Cloud Storage: epath's class, made to always use gcsfs."""

import glob
from collections.abc import Iterator
from typing import IO, Self

import fsspec
from etils.epath import backend, gpath


class _Gcsfs(backend._FileSystemSpecBackend):
    def fs(self, path: object) -> fsspec.AbstractFileSystem:
        # Without a cache of listings, we see what other hosts and processes write.
        return fsspec.filesystem("gs", use_listings_cache=False, finalize_on_close=True)

    def open(self, path: str, mode: str) -> IO:
        return self.fs(path).open(path, mode, **({} if "b" in mode else {"encoding": "utf-8"}))

    def exists(self, path: str) -> bool:
        """gcsfs calls an empty bucket absent if the user may list it, but not read its metadata."""
        if path.count("/") > 2:
            return super().exists(path)
        try:
            self.listdir(path)
        except FileNotFoundError:
            return False
        return True


class BucketPath(gpath.PosixGPath):
    """A gs:// path. epath's class would use TensorFlow if installed, which takes GPU memory."""

    _backend = _Gcsfs()
    # `storage` uses the file system directly. epath's unlink and rmtree expand wildcards, its walk
    # hides errors, and its copy leaves a part of an object behind if it fails.
    fs = property(_backend.fs)

    def glob(self, pattern: str) -> Iterator[Self]:
        """Takes the folder's name literally, where epath's method takes it for a pattern too."""
        names = self.fs.glob(f"{glob.escape(str(self).rstrip('/'))}/{pattern}")
        return (self._new(f"gs://{name}") for name in names)

    def resolve(self, strict: bool = False) -> Self:
        return self

    def is_fifo(self) -> bool:
        return False
