"""Corpora that need no files: CMUdict, and generated tasks."""

import functools
import importlib.metadata
import itertools
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import ClassVar

import numpy as np

from attnlab.data.pairs import Pair, split_of
from attnlab.data.readers.text import read_lines
from attnlab.data.tokenizers import Tokenizer
from attnlab.errors import UserError

SPLITS = ("train", "dev", "test")
NO_LABEL = "-"
_SYMBOLS = list("abcdefghijklmnopqrst")
_LARGEST_SIZE = 1024


def cmudict_file() -> Path:
    """Locates CMUdict's file, which has a BSD licence. The package's GPL code is never imported."""
    package = importlib.metadata.distribution("cmudict")
    return Path(str(package.locate_file("cmudict/data/cmudict.dict")))


def cmudict(split: str) -> list[Pair]:
    """Returns words and their phonemes without stress marks, a row for each pronunciation."""
    pairs = []
    for line in read_lines(cmudict_file()):
        entry, _, phonemes = line.partition("#")[0].strip().partition(" ")
        word = re.sub(r"\(\d+\)$", "", entry)
        if word and split_of(word) == split:
            pairs.append(Pair(word, re.sub(r"\d", "", phonemes)))
    return list(dict.fromkeys(pairs))  # this drops variants that differed only in stress


class Task:
    """A generated corpus: `NAME:train`, or with a size `NAME/16:train` or `NAME/1-40:train`."""

    sizes: ClassVar[tuple[int, int]] = (3, 12)  # the range of sizes, if the corpus names none
    examples: ClassVar[int] = 25_000  # drawn for all splits together; repeats are dropped
    unit: ClassVar[str] = "tokens"  # the unit in which reports give a source's length
    tokens_per_unit: ClassVar[int] = 1  # about how many source tokens make one unit
    # Whether the target is a label for each source symbol. A decoder-only model predicts a label
    # as it reads the symbol, and labels are never fed back as input. The label "-" is not scored.
    labels: ClassVar[bool] = False

    def example(self, random: np.random.RandomState, size: int) -> tuple[str, str]:
        """Returns a source and its target, each with spaces between its symbols."""
        raise NotImplementedError

    def weight(self, symbol: str) -> float:
        """Returns a target symbol's weight in the loss and the accuracy. The end token is "</s>".

        A task that overrides this is tokenised at its spaces, and judged by its accuracy.
        """
        return float(not self.labels or symbol not in (NO_LABEL, "</s>"))

    def generate(self, least: int, greatest: int) -> Iterable[tuple[str, str]]:
        random = np.random.RandomState(0)  # unlike default_rng, fixed across NumPy releases
        sizes = random.randint(least, greatest + 1, self.examples).tolist()
        return (self.example(random, size) for size in sizes)


TASKS: dict[str, type[Task]] = {}


def register_task(name: str) -> Callable[[type[Task]], type[Task]]:
    """A class decorator, which makes a task the corpus `NAME:train`, `:dev` and `:test`."""
    if not (isinstance(name, str) and name.isidentifier()):
        raise TypeError('Give the task a name of letters and digits: @register_task("name").')

    def decorate(cls: type[Task]) -> type[Task]:
        is_ours = name in TASKS and TASKS[name].__module__ == __name__
        if is_ours or name in ("cmudict", "multi30k", "tfds"):
            raise ValueError(f"The corpus name {name!r} is built in. Choose another.")
        TASKS[name] = cls
        return cls

    return decorate


def built_in_names() -> list[str]:
    return ["cmudict", *TASKS]


def built_in_pairs(scheme: str, split: str) -> list[Pair]:
    """Returns a split of a built-in corpus. `scheme` is the corpus's name before the colon."""
    if split not in SPLITS:
        raise UserError(f"{scheme}:{split} is no corpus. Use {scheme}:train, :dev or :test.")
    name, slash, size = scheme.partition("/")
    if name == "cmudict":
        if slash:
            raise UserError(f"Only generated tasks take a size. Use cmudict:{split}.")
        return cmudict(split)
    least, greatest = TASKS[name].sizes
    if slash:
        match = re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", size)
        least, greatest = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
        if not 1 <= least <= greatest <= _LARGEST_SIZE:
            raise UserError(
                f"{scheme} has no valid size. Give one from 1 to {_LARGEST_SIZE:,}, or a range, "
                f"as in {name}/16:{split} or {name}/1-40:{split}."
            )
    return list(_generated(TASKS[name], least, greatest)[split])  # type: ignore[arg-type]


@functools.lru_cache(4)  # a run asks for each split, and a study for its test sets too
def _generated(task: type[Task], least: int, greatest: int) -> dict[str, list[Pair]]:
    splits: dict[str, list[Pair]] = {name: [] for name in SPLITS}
    for pair in dict.fromkeys(Pair(*pair) for pair in task().generate(least, greatest)):
        if task.labels and len(pair.source.split()) != len(pair.target.split()):
            raise UserError(f"{task.__name__} must give one label for each symbol, unlike {pair}.")
        splits[split_of(pair.source)].append(pair)
    return splits


def is_task(corpus: str) -> bool:
    return re.split("[/:]", corpus)[0] in TASKS and corpus.rpartition(":")[2] in SPLITS


def task_of(corpus: str) -> Task:
    """Returns the corpus's task. Any other corpus gets a `Task` with the defaults."""
    return TASKS[re.split("[/:]", corpus)[0]]() if is_task(corpus) else Task()


def longest_example(corpus: str, by_words: bool) -> int:
    """Returns the most tokens that a task's source or target can have, with the end token."""
    return _longest_example(corpus, by_words, type(task_of(corpus)))  # type: ignore[arg-type]


@functools.lru_cache(16)  # the class is part of the cache key, since a plugin may replace it
def _longest_example(corpus: str, by_words: bool, task: object) -> int:
    sides = itertools.chain(*built_in_pairs(*corpus.rsplit(":", 1)))
    # At worst each byte is a token, and SentencePiece adds a word marker at the start.
    return 1 + max((len(s.split()) if by_words else len(s.encode()) + 1 for s in sides), default=0)


def has_loss_weights(corpus: str) -> bool:
    """Whether the corpus is a task in which some target tokens count more than others."""
    return (task := task_of(corpus)).labels or type(task).weight is not Task.weight


def token_weights(corpus: str, tokenizer: Tokenizer) -> np.ndarray:
    """Returns the loss weight of each target id."""
    if not has_loss_weights(corpus):
        return np.ones(tokenizer.size, np.float32)
    symbols = tokenizer.pieces(range(tokenizer.size))
    return np.array(list(map(task_of(corpus).weight, symbols)), np.float32)


@register_task("copy")
class Copy(Task):
    def transform(self, symbols: list[str]) -> list[str]:
        return symbols

    def generate(self, least: int, greatest: int) -> Iterable[tuple[str, str]]:
        random = np.random.RandomState(0)
        lengths = random.randint(least, greatest + 1, self.examples)
        rows = random.choice(_SYMBOLS, (self.examples, greatest))
        lines = (row[:length].tolist() for row, length in zip(rows, lengths, strict=True))
        return ((" ".join(line), " ".join(self.transform(line))) for line in lines)


@register_task("reverse")
class Reverse(Copy):
    def transform(self, symbols: list[str]) -> list[str]:
        return symbols[::-1]


@register_task("swap")
class SwapNeighbours(Copy):
    def transform(self, symbols: list[str]) -> list[str]:
        return [symbol for at in range(0, len(symbols), 2) for symbol in symbols[at : at + 2][::-1]]


@register_task("sort")
class Sort(Copy):
    def transform(self, symbols: list[str]) -> list[str]:
        return sorted(symbols)


@register_task("ends")
class Ends(Copy):
    """The target is a line's first and last symbol, in alphabetical order."""

    sizes = (3, 32)

    def transform(self, symbols: list[str]) -> list[str]:
        return sorted([symbols[0], symbols[-1]])


@register_task("addition")
class Addition(Task):
    """Adds two numbers, written from the lowest digit up. The size is the longer one's digits."""

    sizes = (1, 8)

    def example(self, random: np.random.RandomState, size: int) -> tuple[str, str]:
        def number(digits: int) -> str:
            return "".join(
                map(str, [random.randint(digits > 1, 10), *random.randint(0, 10, digits - 1)])
            )

        terms = [number(size), number(random.randint(size) + 1)][:: random.choice([1, -1])]
        total = str(sum(map(int, terms)))
        return " + ".join(" ".join(term[::-1]) for term in terms), " ".join(total[::-1])


@register_task("recall")
class Recall(Task):
    """Multi-query associative recall (Arora et al., 2023). The size is the number of pairs.

    The source has distinct keys, each followed by its value. The target has each key again, in
    another order and at random gaps, followed by its value. Only those values count.
    """

    sizes, examples, unit, tokens_per_unit = (4, 16), 50_000, "pairs", 2
    _KEYS = _VALUES = 128

    def example(self, random: np.random.RandomState, size: int) -> tuple[str, str]:
        if size > self._KEYS:
            raise UserError(f"recall has {self._KEYS} keys, so its size cannot be larger.")
        keys, values = (
            random.permutation(self._KEYS)[:size],
            random.randint(self._VALUES, size=size),
        )
        pairs = [
            f"k{key} v{value}" for key, value in zip(keys.tolist(), values.tolist(), strict=True)
        ]
        queries = pairs + ["."] * -(-size // 2)
        return " ".join(pairs), " ".join(queries[at] for at in random.permutation(len(queries)))

    def weight(self, symbol: str) -> float:
        return float(symbol.startswith("v"))


@register_task("dense_recall")
class DenseRecall(Task):
    """Recall without blanks. The size is the number of pairs, and a range is taken in doublings.

    With size 2, a source is `k7 v1 k3 v5 k3 k7`. Its last two keys have the labels v5 and v1.
    """

    sizes, examples, unit, tokens_per_unit, labels = (2, 32), 30_000, "pairs", 3, True
    _KEYS = _VALUES = 128

    def generate(self, least: int, greatest: int) -> Iterable[tuple[str, str]]:
        if greatest > self._KEYS:
            raise UserError(f"dense_recall has {self._KEYS} keys, so its size cannot be larger.")
        random = np.random.RandomState(0)
        sizes = [greatest >> halvings for halvings in range((greatest // least).bit_length())]
        return (self.example(random, size) for size in random.choice(sizes, self.examples).tolist())

    def example(self, random: np.random.RandomState, size: int) -> tuple[str, str]:
        keys = [f"k{key}" for key in random.permutation(self._KEYS)[:size].tolist()]
        values = [f"v{value}" for value in random.randint(self._VALUES, size=size).tolist()]
        asked = random.permutation(size).tolist()
        source = [*itertools.chain(*zip(keys, values, strict=True)), *(keys[at] for at in asked)]
        return " ".join(source), " ".join([NO_LABEL] * 2 * size + [values[at] for at in asked])


@register_task("fuzzy_recall")
class FuzzyRecall(Task):
    """Recall where keys and values are runs of 1 to 3 tokens, as in MAD (Poli et al., 2024).

    The size is the number of pairs. They come twice, in two orders. The second time, each token of
    a value is the label of the token before it.
    """

    sizes, examples, unit, tokens_per_unit, labels = (2, 4), 50_000, "pairs", 8, True
    _SYMBOLS, _MOST_PAIRS = 8, 256  # keys and values each have their own 8 symbols

    def example(self, random: np.random.RandomState, size: int) -> tuple[str, str]:
        def run(kind: str) -> tuple[str, ...]:
            count, *numbers = random.randint([3, *[self._SYMBOLS] * 3]).tolist()
            return tuple(f"{kind}{number}" for number in numbers[: count + 1])

        if size > self._MOST_PAIRS:
            raise UserError(f"fuzzy_recall has at most {self._MOST_PAIRS} pairs.")
        values: dict[tuple[str, ...], tuple[str, ...]] = {}
        while len(values) < size:
            values[run("k")] = run("v")
        pairs = [key + value for key, value in values.items()]
        first = [symbol for pair in pairs for symbol in pair]
        again = [symbol for at in random.permutation(size) for symbol in pairs[at]]
        asked = [symbol if symbol[0] == "v" else NO_LABEL for symbol in again]
        return " ".join(first + again), " ".join([NO_LABEL] * (len(first) - 1) + [*asked, NO_LABEL])


@register_task("selective_copy")
class SelectiveCopy(Task):
    """Copies `size` symbols and skips the blanks between them, as in MAD (Poli et al., 2024).

    With size 2, a source is `a . . b > . .`. Its last two blanks have the labels a and b.
    """

    sizes, examples, unit, tokens_per_unit, labels = (6, 6), 50_000, "symbols", 3, True

    def example(self, random: np.random.RandomState, size: int) -> tuple[str, str]:
        drawn = [_SYMBOLS[at] for at in random.randint(16, size=size)] + ["."] * size
        line = [drawn[at] for at in random.permutation(2 * size)]
        labels = [NO_LABEL] * (2 * size + 1) + [symbol for symbol in line if symbol != "."]
        return " ".join([*line, ">", *["."] * size]), " ".join(labels)


@register_task("parity")
class Parity(Task):
    """Random bits, each labelled with the parity of the ones so far (Grazzi et al., 2024)."""

    sizes, unit, labels = (32, 32), "bits", True

    def example(self, random: np.random.RandomState, size: int) -> tuple[str, str]:
        bits = random.randint(2, size=size)
        labels = np.where(bits.cumsum() % 2, "odd", "even")
        return " ".join(map(str, bits.tolist())), " ".join(labels.tolist())


@register_task("needle")
class Needle(Task):
    """A needle in a haystack, as RULER's first task (Hsieh et al., 2024), for a pretrained model.

    One sentence, at a random depth among others that repeat, gives a number. The prompt ends by
    asking for it. The size is the number of other sentences, which have about 6 tokens each.
    """

    sizes, examples = (40, 40), 1250
    _HAY = "The road is long.", "The hill is steep.", "The rain has stopped.", "We walk on."
    _OWNERS = "baker", "pilot", "nurse", "judge", "tailor", "sailor", "farmer", "painter"

    def example(self, random: np.random.RandomState, size: int) -> tuple[str, str]:
        start = f"The secret number of the {random.choice(self._OWNERS)} is"
        number = str(random.randint(10**4, 10**5))
        sentences = list(itertools.islice(itertools.cycle(self._HAY), size))
        sentences.insert(random.randint(size + 1), f"{start} {number}.")
        return " ".join(["Remember the secret number.", *sentences, start]), number
