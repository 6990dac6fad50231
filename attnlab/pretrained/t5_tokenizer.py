"""T5's tokenizer as one SentencePiece model with a piece for each row of the embedding."""

import base64
from typing import Any, TypeAlias

from google.protobuf.message import DecodeError
from sentencepiece import sentencepiece_model_pb2

from attnlab.data.tokenizers import SentencePieceTokenizer
from attnlab.errors import UserError
from attnlab.pretrained import harmless_keys
from attnlab.pretrained.model_files import ModelConfig, ModelFiles, json_bytes
from attnlab.runtime.storage import Json

# The protobuf class is generated at import, so a type checker cannot see its fields.
_Model: TypeAlias = Any
_ModelProto = sentencepiece_model_pb2.ModelProto  # type: ignore[attr-defined]
_TYPES = _ModelProto.SentencePiece


def t5_tokenizer(files: ModelFiles, vocab_size: int) -> SentencePieceTokenizer:
    """Reads T5's tokenizer. Sentinels and spare rows become control pieces."""
    config = files.read_tokenizer_config()
    _require_usual_tokens(config)
    sentinel_count = 100 if config.get("extra_ids") is None else config.size("extra_ids")
    listed = config.listed_tokens()
    config.refuse_unread_keys(harmless_keys.TOKENIZER)
    try:
        described = files.read_json("tokenizer.json")
        model = _read_model(files, described)
        added = {token["id"]: token for token in (described or {}).get("added_tokens", [])}
        added |= listed
        if max(added, default=0) >= vocab_size:
            raise ValueError(f"it adds the id {max(added)}, past vocab_size")
        first_spare = len(model.pieces)
        for index in range(first_spare, vocab_size):
            sentinel = first_spare + sentinel_count - 1 - index  # the highest comes first
            usual = f"<extra_id_{sentinel}>" if sentinel >= 0 else f"<unused_{index}>"
            token = added.get(index, {"content": usual, "special": True})
            taken = any(piece.piece == token["content"] for piece in model.pieces[-300:])
            kind = _TYPES.CONTROL if token["special"] or taken else _TYPES.USER_DEFINED
            model.pieces.add(piece=f"<unused_{index}>" if taken else token["content"], type=kind)
        for piece in model.pieces:  # mT5 keeps its sentinels among the ordinary pieces
            if piece.piece.lstrip("\u2581").startswith("<extra_id_"):
                piece.type = _TYPES.CONTROL
        tokenizer = SentencePieceTokenizer(model.SerializeToString())
    except UserError:
        raise
    except (DecodeError, KeyError, TypeError, ValueError, RuntimeError, OSError) as error:
        raise UserError(f"Cannot read the tokenizer of {files.name} ({error}).") from error
    special = [piece.piece for piece in model.pieces[:3]]
    if special != ["<pad>", "</s>", "<unk>"] or tokenizer.size != vocab_size:
        raise UserError(
            f"The tokenizer of {files.name} has {tokenizer.size} pieces and starts with {special}. "
            f"It must fit vocab_size={vocab_size}, and start with <pad>, </s> and <unk>."
        )
    return tokenizer


def _require_usual_tokens(config: ModelConfig) -> None:
    """Refuses special tokens other than T5's three and the sentinels."""
    classes = [f"{name}Tokenizer{suffix}" for name in ("T5", "MT5") for suffix in ("", "Fast")]
    config.require("tokenizer_class", *classes, can_be_ignored=True)
    config.mark_read("legacy", "add_prefix_space")  # transformers' T5Tokenizer reads neither
    usual = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    for key, token in config.special_tokens():
        if key in usual:
            is_known = token["content"] == usual[key]
        else:
            is_known = token["content"] in usual.values() or "<extra_id_" in token["content"]
        if not is_known:
            reason = f"T5's special tokens are {', '.join(usual.values())} and the sentinels."
            raise config.refusal(key, reason, can_be_ignored=True)


def t5_tokenizer_files(tokenizer: SentencePieceTokenizer) -> dict[str, bytes]:
    """Writes the tokenizer's files without the sentinels, which transformers adds itself."""
    model, sentinels = _ModelProto.FromString(tokenizer.to_bytes()), 0
    described = _as_json(model)
    while (last := model.pieces[-1]).type == _TYPES.CONTROL and last.piece.startswith(
        ("<extra_id_", "<unused_")
    ):
        sentinels += last.piece.startswith("<extra_id_")
        del model.pieces[-1]
    for piece in model.pieces:
        if piece.piece.startswith("\u2581<extra_id_"):
            piece.type = _TYPES.NORMAL
    settings = {"tokenizer_class": "T5Tokenizer", "extra_ids": sentinels}
    return {
        "spiece.model": model.SerializeToString(),
        "tokenizer.json": json_bytes(described),
        "tokenizer_config.json": json_bytes(settings),
    }


def _as_json(model: _Model) -> Json:
    """Builds a tokenizer.json, without which transformers needs sentencepiece and protobuf."""
    pieces = [piece for piece in model.pieces if not piece.piece.startswith("<unused_")]
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    rules = base64.b64encode(model.normalizer_spec.precompiled_charsmap).decode()
    spaces = {
        "type": "Metaspace",
        "replacement": "\u2581",
        "prepend_scheme": "always",
        "split": True,
    }
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    end = {"SpecialToken": {"id": "</s>", "type_id": 0}}
    return {
        "version": "1.0",
        "added_tokens": [
            {
                "id": at,
                "content": piece.piece,
                "special": piece.type != _TYPES.USER_DEFINED,
                **plain,
            }
            for at, piece in enumerate(pieces)
            if piece.type in (_TYPES.CONTROL, _TYPES.UNKNOWN, _TYPES.USER_DEFINED)
        ],
        "normalizer": {"type": "Precompiled", "precompiled_charsmap": rules} if rules else None,
        "pre_tokenizer": {
            "type": "Sequence",
            "pretokenizers": [{"type": "WhitespaceSplit"}, spaces],
        },
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [first, end],
            "pair": [first, end, second, end],
            "special_tokens": {"</s>": {"id": "</s>", "ids": [1], "tokens": ["</s>"]}},
        },
        "decoder": spaces,
        "model": {"type": "Unigram", "unk_id": 2, "vocab": [[x.piece, x.score] for x in pieces]},
    }


def _read_model(files: ModelFiles, described: Json | None) -> _Model:
    if path := files.find("spiece.model"):
        model = _ModelProto.FromString(path.read_bytes())
        if not model.HasField("normalizer_spec"):  # it comes last
            raise UserError(f"{path} is cut short. Get it again.")
        return model
    if not described or described["model"].get("type", "Unigram") != "Unigram":
        raise UserError(f"{files.name} has neither spiece.model nor a Unigram tokenizer.json.")
    model, spec = _ModelProto(), {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
    model.trainer_spec.MergeFrom(type(model.trainer_spec)(**spec))
    special = {token["content"] for token in described["added_tokens"] if token["special"]}
    for piece, score in described["model"]["vocab"]:
        kind = _TYPES.CONTROL if piece in special else _TYPES.NORMAL
        model.pieces.add(
            piece=piece, score=score, type=_TYPES.UNKNOWN if piece == "<unk>" else kind
        )
    normaliser = described.get("normalizer") or {}
    for step in normaliser.get("normalizers", [normaliser]):
        if step.get("precompiled_charsmap"):
            rules = base64.b64decode(step["precompiled_charsmap"])
            model.normalizer_spec.precompiled_charsmap = rules
    return model
