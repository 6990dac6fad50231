"""The tokenizer of a language model: tokenizer.json, changed as tokenizer_config.json says."""

import json

from attnlab.data.tokenizers import ImportedTokenizer
from attnlab.data.vocabulary import token_ids
from attnlab.errors import UserError, first_line
from attnlab.pretrained import harmless_keys
from attnlab.pretrained.model_files import ModelConfig, ModelFiles
from attnlab.runtime.storage import Json

_BYTE_LEVEL_CLASSES = "GPT2Tokenizer", "GPTNeoXTokenizer", "Qwen2Tokenizer", "Qwen3_5Tokenizer"
_CLASSES = *_BYTE_LEVEL_CLASSES, "LlamaTokenizer", "PreTrainedTokenizer", "TokenizersBackend"
_DEFAULT_CLASSES = {
    "gpt2": "GPT2Tokenizer",
    "qwen2": "Qwen2Tokenizer",
    "qwen3": "Qwen2Tokenizer",
    "qwen3_5_text": "Qwen3_5Tokenizer",
    "gpt_neox": "GPTNeoXTokenizer",
    "mamba2": "GPTNeoXTokenizer",
}
_MATCHING_RULES = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)


def language_tokenizer(config: ModelConfig, files: ModelFiles) -> ImportedTokenizer:
    if (described := files.read_json("tokenizer.json")) is None:
        raise UserError(f"{files.name} has no tokenizer.json. Save it with a fast tokenizer.")
    rows, tokenizer_config = config["vocab_size"], files.read_tokenizer_config()
    ends = _token_ids(config, "eos_token_id", rows)
    start = ends[0]
    if config.get("bos_token_id") is not None:
        start = _token_ids(config, "bos_token_id", rows)[0]
    if (generation := files.read_generation_config()).get("eos_token_id") is not None:
        ends += _token_ids(generation, "eos_token_id", rows)  # transformers stops at these
    try:
        described |= {"padding": None, "truncation": None}
        _apply_spacing(described, config, tokenizer_config)
        _add_tokens(described, tokenizer_config, rows)
        tokenizer_config.refuse_unread_keys(harmless_keys.TOKENIZER)
        if (last := max(token_ids(described).values())) < rows:
            other_ends = sorted({*ends} - {ends[0]})
            return ImportedTokenizer(json.dumps(described), start, ends[0], rows, other_ends)
    except UserError:
        raise
    except Exception as error:  # the library raises no narrower type
        raise UserError(
            f"Cannot read tokenizer.json of {files.name} ({first_line(error)})."
        ) from error
    raise UserError(
        f"tokenizer.json of {files.name} has the id {last:,}, and the model has only {rows:,} "
        f"tokens (vocab_size). Get the tokenizer that belongs to it."
    )


def _token_ids(config: ModelConfig, key: str, rows: int) -> list[int]:
    ids = value if isinstance(value := config.get(key), list) else [value]
    if not (ids and all(type(token) is int and 0 <= token < rows for token in ids)):
        raise config.refusal(key, f"It must be below vocab_size, {rows}.")
    return [*ids]


def _tokenizer_class(config: ModelConfig, tokenizer_config: ModelConfig) -> str:
    """Names the class that transformers builds for these files, without the suffix Fast."""
    naming_file = tokenizer_config if tokenizer_config.get("tokenizer_class") else config
    names = [name + suffix for name in _CLASSES for suffix in ("", "Fast")]
    naming_file.require("tokenizer_class", *names, can_be_ignored=True)
    default = _DEFAULT_CLASSES.get(config["model_type"], "TokenizersBackend")
    if config["model_type"] in ("mistral", "qwen2"):  # transformers overrules what these name
        return default
    return (naming_file.get("tokenizer_class") or default).removesuffix("Fast")


def _apply_spacing(described: Json, config: ModelConfig, tokenizer_config: ModelConfig) -> None:
    """Sets where a space is put before the text: by `add_prefix_space`, and `legacy` for Llama."""
    tokenizer_class = _tokenizer_class(config, tokenizer_config)
    adds_space, is_legacy = tokenizer_config.get("add_prefix_space"), tokenizer_config.get("legacy")
    splitter = described.get("pre_tokenizer") or {}
    steps = splitter.get("pretokenizers", [splitter])
    byte_steps = [step for step in steps if step.get("type") == "ByteLevel"]
    if tokenizer_class in _BYTE_LEVEL_CLASSES:
        for step in byte_steps:
            step["add_prefix_space"] = bool(adds_space)
    elif tokenizer_class == "LlamaTokenizer" and not byte_steps:
        # "always" also puts a space after each special token, as the first Llamas did.
        scheme = "never" if adds_space is False else "always" if is_legacy else "first"
        described["normalizer"] = None
        described["pre_tokenizer"] = {
            "type": "Metaspace",
            "replacement": "\u2581",
            "prepend_scheme": scheme,
            "split": False,
        }
        decoders: list[Json] = [
            {"type": "Replace", "pattern": {"String": "\u2581"}, "content": " "},
            {"type": "ByteFallback"},
            {"type": "Fuse"},
        ]
        if scheme != "never":
            decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
        described["decoder"] = {"type": "Sequence", "decoders": decoders}


def _add_tokens(described: Json, tokenizer_config: ModelConfig, rows: int) -> None:
    """Makes each token that the config lists or names one that is never split."""
    added = {token["id"]: token for token in described["added_tokens"]}
    for token_id, token in tokenizer_config.listed_tokens().items():
        added[token_id] = _MATCHING_RULES | {"special": False} | token | {"id": token_id}
    ids = token_ids(described | {"added_tokens": added.values()})
    for key, token in tokenizer_config.special_tokens():
        token_id = ids.setdefault(token["content"], len(ids))
        if token_id not in added:
            if token_id >= rows:
                reason = f"The model has no embedding for {token['content']}."
                raise tokenizer_config.refusal(key, reason, can_be_ignored=True)
            rules = {rule: token.get(rule, False) for rule in _MATCHING_RULES}
            added[token_id] = {"id": token_id, "content": token["content"], "special": True} | rules
    described["added_tokens"] = [added[token_id] for token_id in sorted(added)]
