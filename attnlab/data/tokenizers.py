"""The tokenizers: characters, words between spaces, SentencePiece, and an imported model's."""

import abc
import collections
import functools
import io
import itertools
import json
import re
from collections.abc import Callable, Sequence
from typing import Any

import sentencepiece
from sentencepiece import sentencepiece_model_pb2

from attnlab.batch import END, PAD, UNKNOWN
from attnlab.config.settings import MAX_TOKENS
from attnlab.data.readers.text import normalise_spaces
from attnlab.errors import UserError
from attnlab.runtime.storage import Json

SPECIAL = ("<pad>", "</s>", "<unk>")
_LONGEST_SPELLING = 12  # tokens, which may each end one character and begin the next


class Tokenizer(abc.ABC):
    size: int
    suffix: str  # the suffix of the tokenizer's file
    start: int = END  # what a language model reads before a document
    other_ends: tuple[int, ...] = ()  # further tokens at which generation stops, besides END
    spare: int = 0  # how many of the last ids serve only to spell unseen characters as bytes
    # Whether the tokenizer strips a text and joins its runs of spaces. A line break is then END.
    normalises_spaces: bool = True

    def encode(self, text: str) -> list[int]:
        """Returns a text's ids, followed by END. No text gives PAD or END, not even "</s>"."""
        return self.encode_all([text])[0]

    def encode_all(self, texts: Sequence[str]) -> list[list[int]]:
        return [[*ids, END] for ids in self._encode(list(map(self._normalised, texts)))]

    def encode_paragraphs(self, paragraphs: Sequence[str]) -> list[list[int]]:
        return [[*ids[:-1], self.line_break] for ids in self.encode_all(paragraphs)]

    @functools.cached_property
    def line_break(self) -> int:
        """The token that ends a paragraph."""
        return END if self.normalises_spaces else [END, *self._encode(["\n"])[0]][-1]

    def encode_text(self, text: str) -> list[int]:
        """Returns the ids of a language model's text, without a start or an end token."""
        if not self.normalises_spaces:
            return self._encode([text])[0]
        lines = text.split("\n")
        ids = [*itertools.chain(*self.encode_paragraphs([line for line in lines if line.strip()]))]
        return ids[:-1] if lines[-1].strip() else ids

    def encode_prompt(self, text: str) -> list[int]:
        return [self.start, *self.encode_text(text)]

    def continuation(self, before: Sequence[int], ids: Sequence[int]) -> str:
        """Returns the text that `ids` add after the tokens `before`."""

        def text(ids: Sequence[int]) -> str:
            runs = itertools.groupby(ids, lambda token: self.normalises_spaces and token == END)
            return "".join("\n" * len([*run]) if end else self.decode([*run]) for end, run in runs)

        return text([*before, *ids])[len(text(before)) :]

    def public_ids(self) -> Sequence[int]:
        """Maps each id to the one that users see, which is an imported tokenizer's own id."""
        return range(self.size)

    def internal_ids(self) -> Sequence[int]:
        """Maps each id that users see to the one that the model uses."""
        return range(self.size)

    def _normalised(self, text: str) -> str:
        return normalise_spaces(text) if self.normalises_spaces else text

    @abc.abstractmethod
    def _encode(self, texts: list[str]) -> list[list[int]]: ...

    @abc.abstractmethod
    def unknown_texts(self, text: str) -> list[str]:
        """Returns the text that each UNKNOWN among a text's ids stands for."""

    @abc.abstractmethod
    def decode(self, ids: Sequence[int]) -> str: ...

    @abc.abstractmethod
    def pieces(self, ids: Sequence[int]) -> list[str]:
        """Returns a label for each token. A part of a character is marked, as in é[1/2]."""

    @abc.abstractmethod
    def word_numbers(self, ids: Sequence[int]) -> list[int | None]:
        """Returns the number of each token's space-separated word, or None if it is in no word."""

    @abc.abstractmethod
    def to_bytes(self) -> bytes: ...


class SymbolTokenizer(Tokenizer):
    """Characters, or words between spaces. What training did not show is UNKNOWN.

    Args:
        verbatim: spaces are kept as they are, and among words a line break is a token.
        spells: a character that training did not show is spelt in its UTF-8 bytes instead.
    """

    suffix = ".json"

    def __init__(
        self, kind: str, symbols: Sequence[str], verbatim: bool = False, spells: bool = False
    ) -> None:
        self._kind, self.normalises_spaces = kind, not verbatim
        self._stored = {"kind": kind, "symbols": list(symbols)}
        self._stored |= {"verbatim": True, "spells": spells} if verbatim else {}  # type: ignore[dict-item]
        spare = sorted({*_as_bytes(bytes(range(256)))} - {*symbols}) if spells else []
        self._symbols = [*SPECIAL, *symbols, *spare]
        self._ids = {symbol: at for at, symbol in enumerate(self._symbols) if at > UNKNOWN}
        self.size, self.spare = len(self._symbols), len(spare)

    @classmethod
    def train(
        cls, kind: str, texts: Sequence[str], vocab_size: int, verbatim: bool = False
    ) -> "SymbolTokenizer":
        empty, counts = cls(kind, [], verbatim), collections.Counter[str]()
        for text in texts:
            counts.update(empty._split(empty._normalised(text)))
        ranked = sorted(counts, key=lambda symbol: (-counts[symbol], symbol))
        room = vocab_size - len(SPECIAL)
        spells = verbatim and kind == "character" and room >= 256
        return cls(kind, ranked[: room - 256 * spells], verbatim, spells)

    def _split(self, text: str) -> Sequence[str]:
        if self._kind == "character":
            unseen = {*text} - self._ids.keys() if self.spare else ()
            return text.translate(
                {ord(character): _as_bytes(character.encode()) for character in unseen}
            )
        return (
            [*filter(None, text.split(" "))]
            if self.normalises_spaces
            else re.findall(r"\n|\S+", text)
        )

    def _encode(self, texts: list[str]) -> list[list[int]]:
        return [[self._ids.get(symbol, UNKNOWN) for symbol in self._split(text)] for text in texts]

    def unknown_texts(self, text: str) -> list[str]:
        return [symbol for symbol in self._split(self._normalised(text)) if symbol not in self._ids]

    def decode(self, ids: Sequence[int]) -> str:
        symbols = [self._symbols[index] for index in ids if index >= UNKNOWN]
        if self._kind == "character":
            return "".join(symbols).encode(errors="surrogateescape").decode(errors="replace")
        return re.sub(" ?\n ?", "\n", " ".join(symbols))

    def pieces(self, ids: Sequence[int]) -> list[str]:
        def spelt_text(run: Sequence[int]) -> str:
            return self.decode(run) if min(run) >= self.size - self.spare else ""

        symbols = (self._symbols[index].encode(errors="surrogateescape") for index in ids)
        names = [symbol.decode(errors="backslashreplace") for symbol in symbols]
        return _labels_by_text(ids, spelt_text, names)

    def word_numbers(self, ids: Sequence[int]) -> list[int | None]:
        before = " " if self._kind == "whitespace" else ""
        return number_words([before + self._symbols[i] if i >= UNKNOWN else "" for i in ids])

    def to_bytes(self) -> bytes:
        return json.dumps(self._stored, ensure_ascii=False).encode()


def _as_bytes(content: bytes) -> str:
    """Decodes bytes so that each byte becomes one character."""
    return content.decode("ascii", "surrogateescape")


def _labels_by_text(
    ids: Sequence[int], text_of: Callable[[Sequence[int]], str], names: Sequence[str]
) -> list[str]:
    """Labels each token with its text. Tokens that only spell a text together get numbered parts.

    `text_of` gives "" for tokens that are to keep their `names`, and U+FFFD for a broken character.
    """
    labels, start = list(names), 0
    while start < len(ids):
        count = 1
        for end in range(start + 1, min(start + _LONGEST_SPELLING, len(ids)) + 1):
            if "\ufffd" not in (text := text_of(ids[start:end])):
                if text:
                    count = end - start
                    parts = [f"{text}[{part}/{count}]" for part in range(1, count + 1)]
                    labels[start:end] = parts if count > 1 else [text]
                break
        start += count
    return labels


def number_words(texts: Sequence[str]) -> list[int | None]:
    """Numbers the word that each token belongs to. A blank token is in no word."""
    numbers: list[int | None] = []
    word, after_space = -1, True
    for text in texts:
        after_space |= text.startswith(" ")
        if text.strip(" "):
            word, after_space = word + after_space, False
        numbers.append(word if text.strip(" ") else None)
    return numbers


def encode_lines(
    tokenizer: Tokenizer, lines: Sequence[str], name: str = "Line", first: int = 1
) -> list[list[int]]:
    """Tokenises a trained model's input. A line that is too long is refused, and never cut."""
    encoded = tokenizer.encode_all(lines)
    for number, ids in enumerate(encoded, start=first):
        if len(ids) > MAX_TOKENS:
            raise UserError(
                f"{name} {number} has {len(ids):,} tokens, and the limit is {MAX_TOKENS:,}. "
                f"Split it into sentences."
            )
    return encoded


_WORD_START = "\u2581"
_VERBATIM = "verbatim"  # names the normaliser of a model that keeps the text as it is


def _verbatim(model: bytes, add_bytes: bool) -> bytes:
    """Changes a SentencePiece model so that it keeps every space and every character."""
    proto = sentencepiece_model_pb2.ModelProto.FromString(model)  # type: ignore[attr-defined]
    proto.ClearField("denormalizer_spec")
    spec = {"name": _VERBATIM, "add_dummy_prefix": False, "remove_extra_whitespaces": False}
    proto.normalizer_spec.CopyFrom(type(proto.normalizer_spec)(**spec))
    if add_bytes and not proto.trainer_spec.byte_fallback:
        proto.trainer_spec.byte_fallback = True
        for byte in range(256):
            proto.pieces.add(piece=f"<0x{byte:02X}>", type=proto.SentencePiece.BYTE)
    return proto.SerializeToString()


class SentencePieceTokenizer(Tokenizer):
    """Any SentencePiece model. Its pieces are renumbered, in order, after PAD, END and UNKNOWN."""

    suffix = ".model"

    def __init__(self, model: bytes) -> None:
        self._model = model
        self._processor = processor = sentencepiece.SentencePieceProcessor()
        processor.load_from_serialized_proto(model)
        special = [processor.pad_id(), processor.eos_id(), processor.unk_id()]  # -1 if absent
        self._theirs = special + [i for i in range(processor.get_piece_size()) if i not in special]
        self._ours = {theirs: ours for ours, theirs in enumerate(self._theirs)}
        self._renumbered = special != [PAD, END, UNKNOWN]
        self.size = len(self._theirs)
        proto = sentencepiece_model_pb2.ModelProto.FromString(model)  # type: ignore[attr-defined]
        self.normalises_spaces = proto.normalizer_spec.name != _VERBATIM
        # T5's sentinels are control pieces, which SentencePiece itself neither reads nor writes.
        sentinel_ids = {
            name: theirs
            for name in map("<extra_id_{}>".format, range(100))
            for theirs in processor.piece_to_id([name, _WORD_START + name])
            if processor.is_control(theirs)
        }
        self._sentinels = {self._ours[theirs]: name for name, theirs in sentinel_ids.items()}
        # Texts that SentencePiece is not given. It would take the mark of a word for a space.
        self._literals = {name: [theirs] for name, theirs in sentinel_ids.items()}
        if not self.normalises_spaces:
            spelt = [f"<0x{byte:02X}>" for byte in _WORD_START.encode()]
            self._literals[_WORD_START] = processor.piece_to_id(spelt)
        self._literal = re.compile(f"({'|'.join(self._literals)})")

    @classmethod
    def train(
        cls, texts: Sequence[str], vocab_size: int, verbatim: bool = False
    ) -> "SentencePieceTokenizer":
        """Trains BPE without normalisation, and with bytes for unseen characters."""
        texts = texts if verbatim else [normalise_spaces(text) for text in texts]
        counts = collections.Counter(itertools.chain.from_iterable(texts))
        total = counts.total()
        # Rare pieces are never learnt, so a small corpus gets one merge for each 250 bytes.
        merges = max(sum(len(text.encode()) for text in texts) // 250, 200)
        reserved = len(SPECIAL) + 1  # and the mark of a word's start
        use_bytes = vocab_size >= reserved + 256 + min(len(counts), 64)
        reserved += 256 * use_bytes
        covered = sum(count for _, count in counts.most_common(vocab_size - reserved))
        if covered < 0.98 * total:  # SentencePiece's lowest coverage
            raise UserError(
                f"data.vocab_size={vocab_size} is too small for a corpus with {len(counts)} "
                f"different characters. Raise it to {len(counts) + 260} or more."
            )
        model = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(texts),
            model_writer=model,
            model_type="bpe",
            vocab_size=min(vocab_size, reserved + len(counts) + merges),
            hard_vocab_limit=False,
            character_coverage=1.0 if covered == total else max(covered / total - 1e-4, 0.98),
            byte_fallback=use_bytes,
            normalization_rule_name="identity",
            add_dummy_prefix=not verbatim,
            remove_extra_whitespaces=not verbatim,
            allow_whitespace_only_pieces=verbatim,
            max_sentence_length=1 << 22,
            pad_id=PAD,
            eos_id=END,
            unk_id=UNKNOWN,
            bos_id=-1,
            minloglevel=2,
        )
        return cls(_verbatim(model.getvalue(), False) if verbatim else model.getvalue())

    def verbatim(self) -> "SentencePieceTokenizer":
        """Returns a tokenizer with the same pieces, which keeps all spaces and spells in bytes."""
        return SentencePieceTokenizer(_verbatim(self._model, True))

    def _encode(self, texts: list[str]) -> list[list[int]]:
        encoded = self._processor.encode(
            texts, num_threads=1 if sum(map(len, texts)) < 20_000 else 4
        )
        for ids, text in zip(encoded, texts, strict=True) if self._literals else ():
            if len(parts := re.split(self._literal, text)) > 1:
                part_ids = (self._literals.get(p) or self._processor.encode(p) for p in parts)
                ids[:] = itertools.chain(*part_ids)
        return [[self._ours[i] for i in ids] for ids in encoded] if self._renumbered else encoded

    def unknown_texts(self, text: str) -> list[str]:
        pieces = self._processor.encode(self._normalised(text), out_type=str)
        return [p for p in pieces if self._processor.piece_to_id(p) == self._theirs[UNKNOWN]]

    def decode(self, ids: Sequence[int]) -> str:
        parts = []
        for sentinel, run in itertools.groupby(ids, self._sentinels.get):
            their_ids = [self._theirs[index] for index in run if index > UNKNOWN]
            parts += (
                [sentinel] * len(their_ids) if sentinel else [self._processor.decode(their_ids)]
            )
        return (" " if self.normalises_spaces else "").join(filter(None, parts))

    def pieces(self, ids: Sequence[int]) -> list[str]:
        def spelt_text(run: Sequence[int]) -> str:
            are_bytes = all(i > UNKNOWN and self._processor.is_byte(self._theirs[i]) for i in run)
            return text if are_bytes and (text := self.decode(run)).isprintable() else ""

        return _labels_by_text(ids, spelt_text, [self._piece(index) for index in ids])

    def word_numbers(self, ids: Sequence[int]) -> list[int | None]:
        def text(index: int) -> str:
            if index in self._sentinels:
                return f" {self._sentinels[index]}"
            is_silent = index < UNKNOWN or self._processor.is_control(self._theirs[index])
            return "" if is_silent else self._piece(index).replace(_WORD_START, " ")

        return number_words(list(map(text, ids)))

    def to_bytes(self) -> bytes:
        return self._model

    def _piece(self, index: int) -> str:
        if index <= UNKNOWN:
            return SPECIAL[index]
        return self._processor.id_to_piece(self._theirs[index])


class ImportedTokenizer(Tokenizer):
    """A tokenizer.json, which takes text just as it is.

    Its ids are renumbered: its end token becomes END, and the others follow UNKNOWN in order. No
    text gives PAD or UNKNOWN.

    Args:
        described: the content of tokenizer.json.
        start, end: the ids there of the model's first and last token.
        rows: the number of rows in the model's embedding, which may have spare ones.
        other_ends: the ids there of further tokens that end a text.
    """

    suffix = ".imported"
    normalises_spaces = False

    def __init__(
        self, described: str, start: int, end: int, rows: int, other_ends: Sequence[int] = ()
    ) -> None:
        import tokenizers  # other models do without it

        self.stored: Json = {
            "described": described,
            "start": start,
            "end": end,
            "rows": rows,
        }
        self.stored |= {"other_ends": list(other_ends)} if other_ends else {}
        read: Any = tokenizers.Tokenizer.from_str(described)
        # Release 1 has this step, and transformers, which users install beside us, needs release 0.
        self._tokenizer = read.compile() if hasattr(read, "compile") else read
        # PAD is also START, which a decoder reads before a target.
        self._theirs = [start, end, start, *range(end), *range(end + 1, rows)]
        self._ours = {theirs: ours for ours, theirs in enumerate(self._theirs)} | {end: END}
        self.size, self.start = len(self._theirs), self._ours[start]
        self.other_ends = tuple(self._ours[token] for token in other_ends)

    def _encode(self, texts: list[str]) -> list[list[int]]:
        encoded = self._tokenizer.encode_batch(texts, add_special_tokens=False)
        return [[self._ours[index] for index in encoding.ids] for encoding in encoded]

    def encode_prompt(self, text: str) -> list[int]:
        """Encodes a prompt as transformers does: with a start token if tokenizer.json adds one."""
        return [self._ours[index] for index in self._tokenizer.encode(text).ids] or [self.start]

    def public_ids(self) -> Sequence[int]:
        return self._theirs

    def internal_ids(self) -> Sequence[int]:
        return [self._ours[index] for index in range(self.stored["rows"])]

    def unknown_texts(self, text: str) -> list[str]:
        return []

    def decode(self, ids: Sequence[int]) -> str:
        their_ids = [self._theirs[index] for index in ids if index > UNKNOWN]
        return self._tokenizer.decode(their_ids, skip_special_tokens=False)

    def _surface(self, ids: Sequence[int]) -> str:
        """Returns the tokens' text as it reads after a line break, so that a first space shows."""
        return self.continuation([self.line_break], ids)

    def pieces(self, ids: Sequence[int]) -> list[str]:
        def visible_text(run: Sequence[int]) -> str:
            text = self._surface(run) if min(run) > UNKNOWN else ""
            return text.replace(" ", _WORD_START).replace("\n", "\\n")

        names = [SPECIAL[i] if i <= UNKNOWN else f"<{self._theirs[i]}>" for i in ids]
        return _labels_by_text(ids, visible_text, names)

    def word_numbers(self, ids: Sequence[int]) -> list[int | None]:
        return number_words([self._surface([index]) for index in ids])

    def to_bytes(self) -> bytes:
        return json.dumps(self.stored).encode()
