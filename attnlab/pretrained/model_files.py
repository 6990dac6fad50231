"""The files of a model in the Hugging Face layout, from a folder or from the hub."""

import contextlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401 (it teaches NumPy bfloat16)
import numpy as np
import safetensors

from attnlab.data.tokenizers import Tokenizer
from attnlab.errors import UserError, first_line
from attnlab.runtime.storage import is_remote, local_copy, locate

# "gelu_new" is the tanh approximation, as our gelu is.
ACTIVATIONS = {
    "relu": "relu",
    "gelu_new": "gelu",
    "gelu_pytorch_tanh": "gelu",
    "gelu": "exact_gelu",
    "silu": "silu",
    "swish": "silu",
}


class ModelFiles:
    def __init__(self, model: str) -> None:
        self.name = model
        folder = locate(model)
        self._folder = folder if folder.is_dir() else None
        if not self._folder and (folder.exists() or is_remote(model) or model[:1] in "/.~"):
            raise UserError(f"{model} is no folder. Give the one that holds config.json.")

    def find(self, name: str) -> Path | None:
        if self._folder:
            return self._folder / name if (self._folder / name).is_file() else None
        import huggingface_hub
        from huggingface_hub import errors

        try:
            return Path(huggingface_hub.hf_hub_download(self.name, name))
        except Exception as error:  # the hub's client and its HTTP library raise many types
            offline = isinstance(error, errors.LocalEntryNotFoundError)
            # config.json is asked for first. Once it is there, a gap in the cache is an absence.
            if isinstance(error, errors.EntryNotFoundError) and not (
                offline and name == "config.json"
            ):
                return None
            raise UserError(
                f"Cannot get {self.name} from the Hugging Face hub ({first_line(error)}). Check "
                f"the name and the network, or give a folder that holds the model's files."
            ) from error

    def read_json(self, name: str) -> dict[str, Any] | None:
        if (path := self.find(name)) is None:
            return None
        try:
            content = json.loads(path.read_bytes())
        except ValueError:
            content = None
        if not isinstance(content, dict):
            raise UserError(f"{path} is no JSON object. Get it again.")
        return content

    def read_config(self) -> "ModelConfig":
        if (content := self.read_json("config.json")) is None:
            raise UserError(
                f"{self.name} has no config.json. Give a model in the Hugging Face layout."
            )
        return ModelConfig(self.name, content)

    @contextlib.contextmanager
    def open_tensors(self) -> Iterator["Tensors"]:
        """From one safetensors file, or from its shards."""
        paths = [self.find("model.safetensors")]
        if paths == [None] and (index := self.read_json("model.safetensors.index.json")):
            shards = index.get("weight_map")
            if not (isinstance(shards, dict) and shards and all(map(_is_name, shards.values()))):
                raise UserError(
                    f"The weight_map in model.safetensors.index.json of {self.name} must give "
                    f"each tensor the name of a file beside it. Get it again."
                )
            paths = [self.find(name) for name in sorted(set(shards.values()))]
        places: dict[str, Path] = {}
        with contextlib.ExitStack() as stack:
            for path in paths:
                if path is None:
                    raise UserError(
                        f"{self.name} lacks model.safetensors, or a shard of it. Pickled weights "
                        f"(.bin) are not read: convert them to safetensors."
                    )
                copy = stack.enter_context(local_copy(path))
                try:
                    with safetensors.safe_open(copy, "numpy") as file:
                        places |= dict.fromkeys(file.keys(), copy)
                except safetensors.SafetensorError as error:
                    raise UserError(f"Cannot read {path} ({error}). Get it again.") from None
            yield Tensors(self.name, places)


def _is_name(name: object) -> bool:
    return isinstance(name, str) and Path(name).name == name


class Tensors:
    """Each is read when it is asked for, so that no file is ever in memory as a whole."""

    def __init__(self, model: str, places: dict[str, Path]) -> None:
        self.model, self.places, self.unread = model, places, set(places)

    def __contains__(self, name: str) -> bool:
        return name in self.places

    def __getitem__(self, name: str) -> np.ndarray:
        """In float32."""
        self.unread.discard(name)
        with self._open(name) as file:
            if (kind := file.get_slice(name).get_dtype()) not in ("F16", "BF16", "F32", "F64"):
                raise UserError(f"{self.model} has quantised weights: {name} is of type {kind}.")
            tensor = file.get_tensor(name).astype(np.float32, copy=False)
        if not np.isfinite(tensor).all():
            raise UserError(
                f"{self.places[name].name} of {self.model} is damaged: {name} holds a NaN or an "
                f"infinity. Get it again."
            )
        return tensor

    def require_rows(self, name: str, config: "ModelConfig") -> None:
        """Before anything of the size that the config claims is made."""
        with self._open(name) as file:
            shape = file.get_slice(name).get_shape()
        if shape[:1] != [config.size("vocab_size")]:
            raise UserError(
                f"config.json of {self.model} has vocab_size={config['vocab_size']}, but {name} in "
                f"{self.places[name].name} has the shape {tuple(shape)}. Get both again."
            )

    def _open(self, name: str) -> Any:
        if name not in self.places:
            raise UserError(f"{self.model} lacks the tensor {name}, which its config calls for.")
        return safetensors.safe_open(self.places[name], "numpy")


class ModelConfig(dict[str, Any]):
    """A model's config.json."""

    def __init__(self, model: str, content: dict[str, Any]) -> None:
        super().__init__(content)
        self.model = model

    def refusal(self, key: str, advice: str) -> UserError:
        return UserError(
            f"config.json of {self.model} has {key}={self.get(key)!r}, which is not supported. "
            f"{advice}"
        )

    def require(self, key: str, *supported: Any) -> None:
        """If the key is there and not null."""
        if self.get(key) not in (None, *supported):
            others = ", ".join(map(json.dumps, supported)) or "null"
            raise self.refusal(key, f"attnlab imports only: {others}.")

    def size(self, key: str) -> int:
        if type(self.get(key)) is not int:
            raise self.refusal(key, "It must be a whole number.")
        return self[key]

    def activation(self, key: str, default: str) -> str:
        self.require(key, *ACTIVATIONS)
        return ACTIVATIONS[self.get(key) or default]


class Conversion(NamedTuple):
    """What a model of some family is in our terms."""

    settings: dict[str, Any]
    tokenizer: Tokenizer
    param: Callable[[str], np.ndarray]  # from our name
    ignored: str  # a regular expression for tensors that hold no parameters of the model
