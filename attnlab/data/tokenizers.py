"""Character, whitespace and SentencePiece tokenizers."""

import abc
import collections
import io
import json
import re
import unicodedata
from collections.abc import Sequence

import sentencepiece

from attnlab.errors import UserError

# The same in every vocabulary. PAD is also what a decoder reads before the first token.
PAD, END, UNKNOWN = 0, 1, 2
_SPECIAL = ("<pad>", "</s>", "<unk>")
_WORD_START = "\u2581"


def _tidy(text: str) -> str:
    return unicodedata.normalize("NFC", re.sub(r"[ \t\r\n]+", " ", text).strip())


class Tokenizer(abc.ABC):
    size: int
    suffix: str  # of its file

    def encode(self, text: str) -> list[int]:
        """The ids of a text, and END. No text gives PAD or END, not even "</s>"."""
        return [*self._encode(_tidy(text)), END]

    @abc.abstractmethod
    def _encode(self, text: str) -> list[int]: ...

    @abc.abstractmethod
    def decode(self, ids: Sequence[int]) -> str: ...

    @abc.abstractmethod
    def pieces(self, ids: Sequence[int]) -> list[str]:
        """A label for each token."""

    @abc.abstractmethod
    def word_numbers(self, ids: Sequence[int]) -> list[int | None]:
        """For each token, which of the text's space-separated words it is part of, if any."""

    @abc.abstractmethod
    def to_bytes(self) -> bytes: ...


class SymbolTokenizer(Tokenizer):
    """Characters, or words between spaces. What training did not show is UNKNOWN."""

    suffix = ".json"

    def __init__(self, kind: str, symbols: Sequence[str]) -> None:
        self._kind = kind
        self._symbols = [*_SPECIAL, *symbols]
        self._ids = {symbol: index for index, symbol in enumerate(symbols, start=len(_SPECIAL))}
        self.size = len(self._symbols)

    @classmethod
    def train(cls, kind: str, texts: Sequence[str], vocab_size: int) -> "SymbolTokenizer":
        split = cls(kind, [])._split
        counts = collections.Counter(symbol for text in texts for symbol in split(_tidy(text)))
        ranked = sorted(counts, key=lambda symbol: (-counts[symbol], symbol))
        return cls(kind, ranked[: vocab_size - len(_SPECIAL)])

    def _split(self, text: str) -> list[str]:
        return list(text) if self._kind == "character" or not text else text.split(" ")

    def _encode(self, text: str) -> list[int]:
        return [self._ids.get(symbol, UNKNOWN) for symbol in self._split(text)]

    def decode(self, ids: Sequence[int]) -> str:
        joint = "" if self._kind == "character" else " "
        return joint.join(self.pieces([index for index in ids if index >= UNKNOWN]))

    def pieces(self, ids: Sequence[int]) -> list[str]:
        return [self._symbols[index] for index in ids]

    def word_numbers(self, ids: Sequence[int]) -> list[int | None]:
        before = " " if self._kind == "whitespace" else ""
        return _number_words([before + self._symbols[i] if i >= UNKNOWN else "" for i in ids])

    def to_bytes(self) -> bytes:
        content = {"kind": self._kind, "symbols": self._symbols[len(_SPECIAL) :]}
        return json.dumps(content, ensure_ascii=False).encode()


class SentencePieceTokenizer(Tokenizer):
    suffix = ".model"

    def __init__(self, model: bytes) -> None:
        self._model = model
        self._processor = sentencepiece.SentencePieceProcessor(model_proto=model)
        self.size = self._processor.get_piece_size()

    @classmethod
    def train(cls, texts: Sequence[str], vocab_size: int) -> "SentencePieceTokenizer":
        """BPE without normalisation, and with bytes for unseen characters: all text survives."""
        texts = [_tidy(text) for text in texts]
        counts = collections.Counter(character for text in texts for character in text)
        total = counts.total()
        # Rare pieces are never learnt, so a small corpus gets one merge for each 250 bytes.
        merges = max(sum(len(text.encode()) for text in texts) // 250, 200)
        reserved = len(_SPECIAL) + 1  # and the mark of a word's start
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
            max_sentence_length=1 << 22,
            pad_id=PAD,
            eos_id=END,
            unk_id=UNKNOWN,
            bos_id=-1,
            minloglevel=2,
        )
        return cls(model.getvalue())

    def _encode(self, text: str) -> list[int]:
        return self._processor.encode(text)

    def decode(self, ids: Sequence[int]) -> str:
        return self._processor.decode([int(index) for index in ids if index > UNKNOWN])

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """A character that is spelt in bytes labels each of them."""
        labels = [self._processor.id_to_piece(int(index)) for index in ids]
        start = 0
        for end, index in enumerate(ids, start=1):
            if not self._processor.is_byte(int(index)):
                start = end
            elif (character := self.decode(ids[start:end])).isprintable() and (
                "\ufffd" not in character
            ):
                labels[start:end], start = [character] * (end - start), end
        return labels

    def word_numbers(self, ids: Sequence[int]) -> list[int | None]:
        pieces = [self._processor.id_to_piece(int(index)) for index in ids]
        return _number_words(
            [
                "" if self._processor.is_control(int(index)) else piece.replace(_WORD_START, " ")
                for index, piece in zip(ids, pieces, strict=True)
            ]
        )

    def to_bytes(self) -> bytes:
        return self._model


def _number_words(texts: Sequence[str]) -> list[int | None]:
    """Word numbers for tokens whose texts join into the sentence. Blank ones are in no word."""
    numbers: list[int | None] = []
    word, after_space = -1, True
    for text in texts:
        after_space |= text.startswith(" ")
        if text.strip(" "):
            word, after_space = word + after_space, False
        numbers.append(word if text.strip(" ") else None)
    return numbers


def train_tokenizer(kind: str, texts: Sequence[str], vocab_size: int) -> Tokenizer:
    if kind == "sentencepiece":
        return SentencePieceTokenizer.train(texts, vocab_size)
    return SymbolTokenizer.train(kind, texts, vocab_size)


def read_tokenizer(suffix: str, content: bytes) -> Tokenizer:
    if suffix == SentencePieceTokenizer.suffix:
        return SentencePieceTokenizer(content)
    return SymbolTokenizer(**json.loads(content))
