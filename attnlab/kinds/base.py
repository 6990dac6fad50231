"""What every kind of corpus provides: training batches, requests, and items for the metrics."""

import abc
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import ClassVar

import numpy as np
from ml_collections import ConfigDict

from attnlab.data.batching import Batcher, BatchLayout, StreamBatcher
from attnlab.data.examples import Example, Item
from attnlab.data.pairs import Pair
from attnlab.data.prepare import Preparation, PreparedData
from attnlab.data.vocabulary import Vocabulary
from attnlab.errors import UserError
from attnlab.inference.compiled import Compiled
from attnlab.inference.continuous_batching import TokenHypothesis
from attnlab.inference.interventions import Patches
from attnlab.inference.requests import Request
from attnlab.inference.teacher_forcing import OnProgress
from attnlab.inference.windows import Window
from attnlab.kinds.line_warnings import LineWarnings
from attnlab.models.graph import GraphDefinition
from attnlab.search.options import SearchOptions

# A request that scores references, and for each of its tokens the index of its example.
ExampleRequest = tuple[Request, np.ndarray]
Facts = dict[str, object]  # what an evaluation reports beside its metrics

_NO_SOURCE = "This is a language model, which has no source to read. Use generate."


@dataclasses.dataclass(frozen=True)
class CorpusKind(abc.ABC):
    """One kind of corpus, as a certain model reads it. The class methods need only the settings.

    A method that a kind does not support raises a UserError that names the right command.
    Everywhere, `first_line` is the number of the first text, which messages and sampling use.
    """

    config: ConfigDict
    vocabulary: Vocabulary
    graphs: Sequence[GraphDefinition]  # several for an ensemble
    warnings: LineWarnings | None = None
    patches: Sequence[Patches] = ({},)  # one for all texts, or one for each text

    name: ClassVar[str]  # as in `Setting.corpus` and `Metric.corpus`
    preparation: ClassVar[type[Preparation]]
    example_corpus: ClassVar[str]  # how a user would name such a corpus, for messages
    how_to_shorten: ClassVar[str]  # how a user gets shorter training sequences, for messages
    writes_outputs: ClassVar[bool] = False  # whether evaluation can search for outputs
    has_loss_by_position: ClassVar[bool] = False

    # Settings

    @classmethod
    def fitted_window(cls, config: ConfigDict, graph: GraphDefinition) -> int:
        """`data.window`, lowered to the model's learned positions if this kind reads windows."""
        return config.data.window

    @classmethod  # noqa: B027
    def require_tokenizer(cls, vocabulary: Vocabulary, data: ConfigDict) -> None:
        """Refuses settings under which a trained model's tokenizer cannot read this kind."""

    # Test sets

    @classmethod
    def examples(
        cls, rows: Sequence[Pair], data: ConfigDict, limit: int | None = None
    ) -> list[Example]:
        """Turns a corpus's rows into examples, and with a `limit` takes evenly spaced ones."""
        return evenly_spaced(cls._all_examples(rows, data), data, limit)

    @classmethod
    @abc.abstractmethod
    def _all_examples(cls, rows: Sequence[Pair], data: ConfigDict) -> list[Example]: ...

    @classmethod
    @abc.abstractmethod
    def read_examples(cls, corpus: str, data: ConfigDict) -> list[Example]:
        """Reads the test set that a user has named."""

    @classmethod
    def overlapping_tests(cls, corpora: list[str]) -> list[str]:
        """Picks the test corpora whose text a training corpus of this kind might hold."""
        return corpora

    def for_examples(self, examples: Sequence[Example]) -> "CorpusKind":
        """The kind by which these examples are scored. Its `name` chooses the metrics."""
        return self

    @abc.abstractmethod
    def example_requests(self, examples: Sequence[Example]) -> list[ExampleRequest]:
        """Makes the requests that score the examples' references under teacher forcing."""

    def example_lengths(self, requests: Sequence[ExampleRequest], count: int) -> list[int]:
        """Counts the input tokens of each of `count` examples, without a start or an end token."""
        lengths = np.zeros(count, int)
        for request, owners in requests:
            lengths[owners[:1]] = len(request.source or request.prompt) - 1
        return lengths.tolist()

    def example_windows(self, request: Request, carries_state: bool) -> list[Window]:
        """The windows in which evaluation reads a request."""
        return self.windows(request)

    def far_repeats(self, request: Request, windows: Sequence[Window]) -> np.ndarray:
        """Marks the tokens of the continuation that are far repeats. Only a text has any."""
        return np.zeros(len(request.continuation), bool)

    def window_needed(self, examples: Sequence[Example]) -> int | None:
        """The window that reading these examples whole takes, if the model's is too short."""
        return None

    def for_metrics(
        self, items: list[Item], loss_by_position: list[float]
    ) -> tuple[list[Item], Facts]:
        """Completes the scored items for the metrics, and returns the facts that go with them.

        A fact named "note" goes to the log instead.
        """
        return items, {}

    @abc.abstractmethod
    def decode_lengths(self, items: Sequence[Item]) -> tuple[int, int]:
        """The numbers of source and target tokens that decoding must hold for these items."""

    # Training

    @classmethod
    @abc.abstractmethod
    def training_length(cls, config: ConfigDict) -> int:
        """The most tokens that one side of a training sequence can have."""

    @abc.abstractmethod
    def mean_lengths(self, rows: Sequence[Pair]) -> tuple[int, int]:
        """The mean numbers of source and target tokens in a training sequence of such rows."""

    @abc.abstractmethod
    def positions_needed(self, data: PreparedData) -> int:
        """The most positions that the model reads at once, in any split."""

    @abc.abstractmethod
    def within_reach(self, data: PreparedData) -> PreparedData:
        """Drops the training data that a decoder with a limited output length cannot write."""

    @abc.abstractmethod
    def batcher(self, data: PreparedData, layout: BatchLayout) -> Batcher | StreamBatcher: ...

    @classmethod
    @abc.abstractmethod
    def random_batcher(
        cls, config: ConfigDict, graph: GraphDefinition, layout: BatchLayout
    ) -> Batcher | StreamBatcher:
        """Makes batches of random tokens in the shapes of training, for timing a machine."""

    def carried_streams(self, data: PreparedData) -> int:
        """The number of rows whose recurrent state lasts from one batch to the next."""
        return 0

    @abc.abstractmethod
    def training_requests(self, examples: Sequence[Example]) -> Iterator[Request]:
        """Cuts the examples into sequences as training would."""

    # A user's texts

    @abc.abstractmethod
    def cleaned(self, texts: list[str]) -> list[str]:
        """Returns the texts as this kind of model reads them."""

    @abc.abstractmethod
    def input_ids(self, text: str) -> list[int]:
        """The ids that the model reads for a source, or for a prompt."""

    @property
    @abc.abstractmethod
    def start_token(self) -> int:
        """The token that the decoder reads before a target or a document."""

    @abc.abstractmethod
    def rows_to_score(self, corpus: str, data: ConfigDict) -> tuple[Iterable[Pair], int | None]:
        """Opens a corpus for `attnlab score`. Also returns the number of rows, if it is known."""

    @abc.abstractmethod
    def texts_and_targets(self, rows: Sequence[Pair]) -> tuple[list[str], list[str] | None]:
        """Turns a corpus's rows into the arguments of `scoring_requests`."""

    @abc.abstractmethod
    def scoring_requests(
        self,
        texts: list[str],
        targets: list[str] | None,
        first_line: int = 1,
        truncate_prompt: bool = False,
    ) -> list[Request]:
        """Makes requests that score the targets, or without targets a language model's texts."""

    @abc.abstractmethod
    def logit_requests(self, texts: list[str], targets: list[str] | None = None) -> list[Request]:
        """Makes requests with a position for each token of a prompt, or for START and a target."""

    @abc.abstractmethod
    def attention_requests(
        self, texts: list[str], targets: list[str] | None, first_line: int = 1
    ) -> list[Request]:
        """Makes requests as for scoring, in which a language model reads its last token too."""

    @abc.abstractmethod
    def answer_ids(self, text: str, target_prefix: str, word: str) -> tuple[Sequence[int], bool]:
        """Tokenises a word as the model's next output. Also says if the tokens before it stay."""

    def windows(self, request: Request) -> list[Window]:
        """The windows in which `score` reads a request."""
        return [Window(0, 1, len(request.tokens))]

    def has_start_token(self, request: Request) -> bool | None:
        """Whether a language model reads a start token first. None for other models."""
        return None

    # Only for pairs

    def require_pairs(self) -> None:
        raise UserError(_NO_SOURCE)

    def source_ids(self, lines: list[str], first_line: int = 1) -> list[list[int]]:
        raise UserError(_NO_SOURCE)

    def search(
        self,
        model: Compiled,
        sources: list[str],
        options: SearchOptions,
        prefixes: list[str] | None = None,
        first_line: int = 1,
        on_progress: OnProgress | None = None,
        expected_lengths: Sequence[int] | None = None,
    ) -> list[list[TokenHypothesis]]:
        """Finds the n best outputs for each source."""
        raise UserError(_NO_SOURCE)

    # Only for documents

    def prompt_requests(
        self,
        prompts: list[str],
        continuations: list[str] | None = None,
        first_line: int = 1,
        truncate_prompt: bool = False,
    ) -> list[Request]:
        raise UserError(
            "This model needs a source, so use translate. A language model is trained with "
            "--config=language_model."
        )

    def sliding_window(self, positions: int) -> int | None:
        """The window's size if the model cannot read so many positions at once, and else None."""
        return None


def evenly_spaced(examples: list[Example], data: ConfigDict, limit: int | None) -> list[Example]:
    """Takes at most `limit` examples. A section whose predecessor is left out starts a document."""
    count = min(limit or len(examples), len(examples))
    chosen = [index * len(examples) // count for index in range(count)]
    return [
        examples[index]
        if data.paragraphs or previous == index - 1
        else examples[index]._replace(continues=False)
        for previous, index in itertools.pairwise([-1, *chosen])
    ]


def reference_requests(kind: CorpusKind, examples: Sequence[Example]) -> list[ExampleRequest]:
    """Makes a request for each reference of examples that have a source or a prompt."""
    owners = [index for index, example in enumerate(examples) for _ in example.references]
    references = [reference for example in examples for reference in example.references]
    quiet = dataclasses.replace(kind, warnings=None)  # search gives the same warnings
    requests = quiet.scoring_requests([examples[index].source for index in owners], references)
    return [
        (request, np.full(len(request.continuation), index))
        for request, index in zip(requests, owners, strict=True)
    ]
