"""The files of a model in the Hugging Face layout, from a folder or from the hub."""

import contextlib
import json
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401 (it teaches NumPy bfloat16)
import numpy as np
import safetensors

from attnlab.data.tokenizers import Tokenizer
from attnlab.errors import UserError, first_line
from attnlab.runtime.storage import Json, is_remote, local_copy, locate

# "gelu_new" is the tanh approximation, as our gelu is.
ACTIVATIONS = {
    "relu": "relu",
    "gelu_new": "gelu",
    "gelu_pytorch_tanh": "gelu",
    "gelu": "exact_gelu",
    "silu": "silu",
    "swish": "silu",
}

_CONFIGS = "config.json", "generation_config.json", "tokenizer_config.json"
_TOKEN_NAMES = "special_tokens_map.json"  # older models keep a part of tokenizer_config.json here
_OTHER_FILES = "tokenizer.json", "spiece.model", "added_tokens.json", "chat_template.jinja"


class ModelFiles:
    """A model's files, in a folder or on the hub. Its configs are read without `ignored_keys`."""

    def __init__(self, model: str, ignored_keys: Collection[str] = ()) -> None:
        self.name, self._ignored_keys = model, ignored_keys
        self._paths: dict[str, Path | None] = {}
        folder = locate(model)
        self._folder = folder if folder.is_dir() else None
        if not self._folder and (folder.exists() or is_remote(model) or model[:1] in "/.~"):
            raise UserError(f"{model} is no folder. Give the one that holds config.json.")

    def find(self, name: str) -> Path | None:
        if name not in self._paths:
            self._paths[name] = self._fetch(name)
        return self._paths[name]

    def _fetch(self, name: str) -> Path | None:
        if self._folder:
            return self._folder / name if (self._folder / name).is_file() else None
        import huggingface_hub
        from huggingface_hub import errors

        try:
            return Path(huggingface_hub.hf_hub_download(self.name, name))
        except Exception as error:  # the hub's client and its HTTP library raise many types
            # Offline, a gap in the cache counts as an absence, but not for these two files:
            # without its settings, a tokenizer would silently give other ids.
            may_exist = (
                name in ("config.json", "tokenizer_config.json")
                and isinstance(error, errors.LocalEntryNotFoundError)
                and huggingface_hub.try_to_load_from_cache(self.name, name) is None
            )
            if isinstance(error, errors.EntryNotFoundError) and not may_exist:
                return None
            raise UserError(
                f"Cannot get {name} of {self.name} from the Hugging Face hub "
                f"({first_line(error)}). Check the name and the network, or give a folder that "
                f"holds the model's files."
            ) from error

    def read_json(self, name: str) -> Json | None:
        if (path := self.find(name)) is None:
            return None
        try:
            content = json.loads(path.read_bytes())
        except ValueError as error:
            raise UserError(f"{path} is no JSON ({error}). Mend it, or get it again.") from error
        if not isinstance(content, dict):
            raise UserError(f"{path} is no JSON object. Get it again.")
        return content

    def read_config(self) -> "ModelConfig":
        if self.find("config.json") is None:
            raise UserError(
                f"{self.name} has no config.json. Give a model in the Hugging Face layout."
            )
        return self._read_keys("config.json")

    def read_generation_config(self) -> "ModelConfig":
        return self._read_keys("generation_config.json")

    def read_tokenizer_config(self) -> "ModelConfig":
        config = self._read_keys("tokenizer_config.json")
        if "added_tokens_decoder" not in config:  # as in transformers
            config.update(self._read_keys(_TOKEN_NAMES))
        for key in ("split_special_tokens", "do_lower_case", "fix_mistral_regex"):
            config.require(key, False, can_be_ignored=True)
        config.require("sp_model_kwargs", {}, can_be_ignored=True)
        return config

    def _read_keys(self, name: str) -> "ModelConfig":
        """Reads one config file. A missing file gives a config without keys."""
        content = self.read_json(name) or {}
        kept = {key: value for key, value in content.items() if key not in self._ignored_keys}
        return ModelConfig(self.name, kept, name)

    def files_for_export(self) -> dict[str, bytes]:
        """Returns the content of the configs, the tokenizer and the chat template, by name."""
        configs = [self._read_keys(name) for name in (*_CONFIGS, _TOKEN_NAMES)]
        contents = {config.file: json_bytes(config) for config in configs if config}
        for name in _OTHER_FILES:
            if path := self.find(name):
                contents[name] = path.read_bytes()
        return contents

    @contextlib.contextmanager
    def open_tensors(self) -> Iterator["Tensors"]:
        """Opens the weights, in one safetensors file or in its shards."""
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


def json_bytes(content: Json) -> bytes:
    return json.dumps(content, indent=2).encode() + b"\n"


def _is_name(name: object) -> bool:
    return isinstance(name, str) and Path(name).name == name


class Tensors:
    """A model's weights. Each is read on request, so that no whole file is ever in memory."""

    def __init__(self, model: str, places: dict[str, Path]) -> None:
        self.model, self.places, self.unread = model, places, set(places)

    def __contains__(self, name: str) -> bool:
        return name in self.places

    def __getitem__(self, name: str) -> np.ndarray:
        """Reads a tensor in float32."""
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
        """Checks an embedding's rows against vocab_size, before anything of that size is built."""
        with self._open(name) as file:
            shape = file.get_slice(name).get_shape()
        if shape[:1] != [config.size("vocab_size")]:
            raise UserError(
                f"config.json of {self.model} has vocab_size={config['vocab_size']}, but {name} in "
                f"{self.places[name].name} has the shape {tuple(shape)}. Get both again."
            )

    def _open(self, name: str) -> safetensors.safe_open:
        if name not in self.places:
            raise UserError(f"{self.model} lacks the tensor {name}, which its config calls for.")
        return safetensors.safe_open(self.places[name], "numpy")


class ModelConfig(Json):
    """A model's JSON config, which notes the keys that are read, so that none goes unheeded."""

    def __init__(self, model: str, content: Json, file: str = "config.json") -> None:
        super().__init__(content)
        self.model, self.file = model, file
        self._read: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        self._read.add(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self._read.add(key)
        return super().get(key, default)

    def mark_read(self, *keys: str) -> None:
        """Marks keys as read, because the values of other keys leave them without effect."""
        self._read.update(keys)

    def refuse_unread_keys(self, harmless: Collection[str]) -> None:
        """Refuses every key that was not read, unless it is harmless or null."""
        keys = [
            key
            for key, value in self.items()
            if value is not None and key not in self._read and key not in harmless
        ]
        if keys:
            shown = ", ".join(f"{key}={self[key]!r:.60}" for key in keys)
            raise UserError(
                f"{self.file} of {self.model} has {shown}, which attnlab cannot follow. "
                f"{_how_to_ignore(keys)}"
            )

    def refusal(self, key: str, advice: str, can_be_ignored: bool = False) -> UserError:
        if can_be_ignored:
            advice += f" {_how_to_ignore([key])}"
        return UserError(
            f"{self.file} of {self.model} has {key}={self.get(key)!r:.200}, which is not "
            f"supported. {advice}"
        )

    def require(self, key: str, *supported: object, can_be_ignored: bool = False) -> None:
        """Refuses a key whose value is neither null nor one of the supported values."""
        if self.get(key) not in (None, *supported):
            others = ", ".join(map(json.dumps, supported)) or "null"
            raise self.refusal(key, f"attnlab imports only: {others}.", can_be_ignored)

    def listed_tokens(self) -> dict[int, Json]:
        """Returns the tokens that a tokenizer's config adds to the vocabulary, by id."""
        listed = self.get("added_tokens_decoder") or {}
        if not isinstance(listed, dict) or not all(
            token_id.isdecimal() and _is_token(token) for token_id, token in listed.items()
        ):
            raise self.refusal("added_tokens_decoder", "It must give a token for each id.")
        return {int(token_id): token for token_id, token in listed.items()}

    def special_tokens(self) -> Iterator[tuple[str, Json]]:
        """Yields each special token in a tokenizer's config with its key, such as eos_token."""
        for key in [key for key in self if key.endswith("_token") and not key.startswith("add_")]:
            if self[key] is not None:
                yield key, self._token(key, self[key])
        for key in ("additional_special_tokens", "extra_special_tokens"):
            tokens = self.get(key) or []
            for token in tokens.values() if isinstance(tokens, dict) else tokens:
                yield key, self._token(key, token)

    def _token(self, key: str, given: str | Json) -> Json:
        token = {"content": given} if isinstance(given, str) else given
        if not _is_token(token):
            raise self.refusal(key, "A token must be a text.", can_be_ignored=True)
        return token

    def size(self, key: str) -> int:
        if type(self.get(key)) is not int:
            raise self.refusal(key, "It must be a whole number.")
        return self[key]

    def activation(self, key: str, default: str) -> str:
        self.require(key, *ACTIVATIONS)
        return ACTIVATIONS[self.get(key) or default]


def _is_token(token: object) -> bool:
    return isinstance(token, dict) and isinstance(token.get("content"), str)


def _how_to_ignore(keys: list[str]) -> str:
    return (
        f"To import the model without that, though it may then answer otherwise than in "
        f"transformers, add --ignore_keys={','.join(keys)}."
    )


class Conversion(NamedTuple):
    """What a model of some family is in our terms."""

    settings: Json
    tokenizer: Tokenizer
    param: Callable[[str], np.ndarray]  # gives the array for one of attnlab's parameter names
    ignored: str  # a regular expression for tensors that hold no parameters of the model
