"""The tokenizers of both sides."""

import dataclasses
import json
import unicodedata
from collections.abc import Mapping
from pathlib import Path

from google.protobuf.message import DecodeError
from ml_collections import ConfigDict

from attnlab.batch import END
from attnlab.config.settings import MAX_VOCAB
from attnlab.data.pairs import Pair
from attnlab.data.readers.text import open_binary
from attnlab.data.tokenizers import (
    ImportedTokenizer,
    SentencePieceTokenizer,
    SymbolTokenizer,
    Tokenizer,
)
from attnlab.errors import UserError, first_line
from attnlab.runtime.storage import Json, locate

_LARGEST_MODEL = 1 << 27  # bytes
_USUAL_ENDS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>")


@dataclasses.dataclass(frozen=True)
class Vocabulary:
    source: Tokenizer
    target: Tokenizer  # the same object, if shared
    # An imported model's configs and tokenizer files, by name. They pass with the vocabulary to
    # every model that is fine-tuned or saved from it, so that an export can write them again.
    imported_files: Mapping[str, bytes] = dataclasses.field(
        default_factory=dict, repr=False, compare=False
    )

    @classmethod
    def make(cls, pairs: list[Pair], data: ConfigDict) -> "Vocabulary":
        """Reads the tokenizers that `data` names, and trains the rest on `pairs`."""
        sources, targets = [pair.source for pair in pairs], [pair.target for pair in pairs]
        if data.pretrained_tokenizer:
            shared = read_pretrained(data.pretrained_tokenizer)
            if data.running_text:
                _require_lossless(shared, targets[:1000], data)
            return cls(shared, shared)
        if data.shared_vocab:
            shared = _make_tokenizer("source", list(filter(None, sources + targets)), data)
            return cls(shared, shared)
        return cls(
            _make_tokenizer("source", sources, data), _make_tokenizer("target", targets, data)
        )

    @property
    def shared(self) -> bool:
        return self.source is self.target

    @property
    def sizes(self) -> tuple[int | None, int]:
        """The source's size, or None if it is shared, and the target's."""
        return None if self.shared else self.source.size, self.target.size

    def same_as(self, other: "Vocabulary") -> bool:
        return all(
            ours.pieces(range(ours.size)) == theirs.pieces(range(theirs.size))
            for ours, theirs in ((self.source, other.source), (self.target, other.target))
        )


def _make_tokenizer(side: str, texts: list[str], data: ConfigDict) -> Tokenizer:
    verbatim = data.running_text and not data.paragraphs
    if path := data[f"{side}_sentencepiece_model"]:
        given = read_sentencepiece(locate(path))
        return given.verbatim() if verbatim else given
    if data[f"{side}_tokenizer"] == "sentencepiece":
        return SentencePieceTokenizer.train(texts, data.vocab_size, verbatim)
    return SymbolTokenizer.train(data[f"{side}_tokenizer"], texts, data.vocab_size, verbatim)


def read_sentencepiece(path: Path) -> SentencePieceTokenizer:
    with open_binary(path) as file:
        content = file.read(_LARGEST_MODEL)
    try:
        tokenizer = SentencePieceTokenizer(content)
    except (RuntimeError, ValueError, OSError, DecodeError):
        raise UserError(
            f"{path} is no SentencePiece model. Give the .model file that spm_train wrote."
        ) from None
    if tokenizer.size > MAX_VOCAB:
        raise UserError(f"{path} has {tokenizer.size:,} pieces, and the limit is {MAX_VOCAB:,}.")
    return tokenizer


def pretrained_file(name: str) -> Path:
    """Locates the tokenizer.json of a file, a folder or a model on the hub."""
    if (path := locate(name)).exists() or name.endswith(".json"):
        return path / "tokenizer.json" if path.is_dir() else path
    import huggingface_hub  # slow to import

    try:
        return Path(huggingface_hub.hf_hub_download(name, "tokenizer.json"))
    except Exception as error:  # the hub's client and its HTTP library raise many types
        raise UserError(
            f"Cannot get the tokenizer.json of {name} from the Hugging Face hub "
            f"({first_line(error)}). Check the name and the network, or give that file."
        ) from error


def read_pretrained(name: str) -> Tokenizer:
    """Reads a tokenizer.json. Documents end with its usual end token, or else with a new one."""
    with open_binary(path := pretrained_file(name)) as file:
        content = file.read(_LARGEST_MODEL)
    try:
        described = json.loads(content) | dict.fromkeys(["padding", "truncation", "post_processor"])
        ids = token_ids(described)
        end = next((ids[token] for token in _USUAL_ENDS if token in ids), max(ids.values()) + 1)
        if (rows := max(end, *ids.values()) + 1) <= MAX_VOCAB:
            return ImportedTokenizer(json.dumps(described), end, end, rows)
    except Exception as error:  # the library raises no narrower type
        raise UserError(f"{path} is no tokenizer.json ({first_line(error)}).") from error
    raise UserError(f"{path} has {rows:,} tokens, and the limit is {MAX_VOCAB:,}.")


def token_ids(described: Json) -> dict[str, int]:
    """Maps each token of a parsed tokenizer.json to its id."""
    vocab = described["model"]["vocab"]
    ids = vocab if isinstance(vocab, dict) else {entry[0]: at for at, entry in enumerate(vocab)}
    return ids | {entry["content"]: entry["id"] for entry in described["added_tokens"]}


def _require_lossless(tokenizer: Tokenizer, texts: list[str], data: ConfigDict) -> None:
    """Refuses a tokenizer that loses text, which bits per character would not count."""

    def plain(text: str) -> str:
        return unicodedata.normalize("NFC", text).strip(" ")

    for text in texts:
        ids = tokenizer.encode_text(text)
        if END not in ids and plain(tokenizer.decode(ids)) != plain(text):
            raise UserError(
                f"The tokenizer of {data.pretrained_tokenizer} does not give {text[:60]!r} back as "
                f"it is. Choose one that keeps all text, such as openai-community/gpt2."
            )


def stored_tokenizer(suffix: str, content: bytes) -> Tokenizer:
    if suffix == SentencePieceTokenizer.suffix:
        return SentencePieceTokenizer(content)
    kind = ImportedTokenizer if suffix == ImportedTokenizer.suffix else SymbolTokenizer
    return kind(**json.loads(content))
