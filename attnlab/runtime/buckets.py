"""epath's gs:// paths, always through gcsfs."""

import glob
from collections.abc import Iterator
from typing import IO, Any, Self

import fsspec
from etils.epath import backend, gpath


class _Gcsfs(backend._FileSystemSpecBackend):
    def fs(self, path: Any) -> Any:
        # Without a cache of listings, we see what other hosts and processes write.
        return fsspec.filesystem("gs", use_listings_cache=False, finalize_on_close=True)

    def open(self, path: Any, mode: str) -> IO[Any]:
        return self.fs(path).open(path, mode, **({} if "b" in mode else {"encoding": "utf-8"}))

    def exists(self, path: Any) -> bool:
        """gcsfs calls an empty bucket absent if the user may list it, but not read its metadata."""
        if path.count("/") > 2:
            return super().exists(path)
        try:
            self.listdir(path)
        except FileNotFoundError:
            return False
        return True


class BucketPath(gpath.PosixGPath):
    """epath's own class takes TensorFlow where that is installed, and it takes the GPU's memory."""

    _backend = _Gcsfs()
    # For what epath lacks: its unlink and rmtree expand wildcards, its walk hides errors, and its
    # copy leaves a part of an object if it fails.
    fs = property(_backend.fs)

    def glob(self, pattern: str) -> Iterator[Self]:
        """epath's takes the folder's own name for a pattern too."""
        found = self.fs.glob(f"{glob.escape(str(self).rstrip('/'))}/{pattern}")
        return (self._new(f"gs://{name}") for name in found)

    def resolve(self, strict: bool = False) -> Self:
        return self

    def is_fifo(self) -> bool:
        return False
