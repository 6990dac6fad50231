"""A trained model on text: a vocabulary around compiled functions on ids."""

import copy
import dataclasses
import itertools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict

from attnlab.analysis.maps import attention_maps, require_attention
from attnlab.batch import END, START, power_of_2
from attnlab.config.resolve import checked
from attnlab.config.settings import SETTINGS
from attnlab.data.readers.text import clean
from attnlab.data.tokenizers import encode_lines
from attnlab.data.vocabulary import Vocabulary
from attnlab.errors import UserError
from attnlab.inference import continuous_batching, interventions, teacher_forcing
from attnlab.inference.compiled import Compiled
from attnlab.inference.continuous_batching import TokenHypothesis
from attnlab.inference.encoding import LineWarnings, RequestMaker
from attnlab.inference.interventions import Activations, Outputs
from attnlab.inference.loading import read_members
from attnlab.inference.next_words import MOST_TOKENS, next_words
from attnlab.inference.requests import Request, batch_of, require_positions
from attnlab.inference.teacher_forcing import OnProgress, TokenScores
from attnlab.models.graph import GraphDefinition
from attnlab.models.seq2seq import Seq2Seq
from attnlab.runs.checkpoints import save_model
from attnlab.runs.workdir import Workdir
from attnlab.runtime.devices import warn_of_unused_gpu
from attnlab.search.options import SearchOptions, require_new_tokens, search_options

if TYPE_CHECKING:
    from attnlab.reports.heads import Attribution

Location = str | os.PathLike[str]
Texts = str | Iterable[str]
Patch = Mapping[str, Any] | Sequence[Mapping[str, Any]]

DEFAULT_TOKENS = 100
MAX_NEXT_WORDS = 1000


@dataclasses.dataclass(frozen=True)
class Scored:
    """A text and its natural log-probability. `tokens` has the end token, if that is scored."""

    text: str
    tokens: list[str]
    token_log_probs: list[float]
    log_prob: float


@dataclasses.dataclass(frozen=True)
class Likelihood(Scored):
    """What `score` gives."""

    is_greedy: bool  # whether each token was the model's first choice


@dataclasses.dataclass(frozen=True)
class Hypothesis(Scored):
    """An output of search."""

    score: float  # log_prob, normalised by length
    finished: bool  # False if it reached the length limit


class Tokenized(NamedTuple):
    ids: list[int]
    tokens: list[str]


def load(
    workdir: Location | Sequence[Location],
    *,
    checkpoint: str | int = "best",
    average: int = 1,
    trust_code: bool = False,
    batch_size: int | None = None,
    dtype: str = "float32",
    precision: str | None = None,
    without_heads: Texts = (),
    overrides: Mapping[str, Any] | None = None,
) -> "Model":
    """A trained model, or an ensemble of several workdirs that share a vocabulary.

    Args:
        checkpoint: "best", "last" or a step.
        average: takes the mean of this many best or last checkpoints.
        trust_code: runs the copies of plugins that the workdir holds.
        batch_size: sentences that are run at once; by default at most 64 a device, 128 if greedy.
        dtype: of the activations. "bfloat16" is for accelerators.
        precision: of float32 matrix products on an accelerator: "default", "high" or "highest".
            By default the fastest in search, and the highest elsewhere.
        without_heads: heads whose outputs are set to zero, named as in "decoder:5.1".
        overrides: other settings for the trained weights, as in `{"model.window.size": 64}`.
    """
    if batch_size is not None and batch_size < 1:
        raise UserError(f"batch_size must be at least 1, not {batch_size}.")
    checked("dtype", dtype, SETTINGS["train.dtype"])
    checked("precision", precision or "default", SETTINGS["train.precision"])
    warn_of_unused_gpu()
    paths = [workdir] if isinstance(workdir, str | os.PathLike) else workdir
    workdirs = list(map(Workdir, paths))
    members = read_members(workdirs, checkpoint, average, trust_code, overrides or {})
    (config, *_), (vocabulary, *_), graphs, params, steps, (plugins, *_) = zip(
        *members, strict=True
    )
    model = Model(config, vocabulary, Compiled(graphs, params, batch_size, dtype, precision))
    warnings = LineWarnings(None if config.data.running_text else config.data.max_length)
    model.requests = dataclasses.replace(model.requests, warnings=warnings)
    model.steps, model._workdir, model._plugins = steps, workdirs[0], plugins
    return model.intervene(without_heads=without_heads) if without_heads else model


class Model:
    """Made by `load`. Each method takes one text or several, and gives one result or a list.

    `options` are the search flags of `attnlab translate`, such as `beam_size=5`. Where a method
    takes a source and a target, a language model takes one text.
    """

    config: ConfigDict  # the run's settings

    def __init__(self, config: ConfigDict, vocabulary: Vocabulary, compiled: Compiled) -> None:
        self.config, self.vocabulary, self.compiled = config, vocabulary, compiled
        data = config.data
        self.requests = RequestMaker(
            vocabulary, compiled.graphs, data.running_text, data.window, data.paragraphs
        )
        self.steps: Sequence[Sequence[int]] = ()  # of the checkpoints that it was loaded from
        self._workdir: Workdir | None = None
        self._plugins: list[Path] = []
        self._without: list[str] = []

    # Teacher forcing

    def score(
        self, source: Texts, target: Texts | None = None, *, truncate_prompt: bool = False
    ) -> Any:
        """The `Likelihood` of a target given its source, or of a continuation given its prompt.

        A language model also scores a text alone: just its tokens, after one start token.
        """
        texts, others = self._inputs(source, target)
        return _like(source, self.likelihoods(texts, others, truncates=truncate_prompt))

    def evaluate(self, corpus: Location | None = None, **options: Any) -> dict[str, Any]:
        """What `attnlab evaluate --json` prints, by default for the run's test set."""
        from attnlab.evaluation.evaluate import evaluate, named_examples, stored_split  # slow

        name, examples = named_examples(str(corpus or ""), self.config, self._workdir)
        return stored_split(name) | evaluate(self, examples, self._options(options)).metrics

    def tokenize(self, text: Texts) -> Any:
        """The `ids` and `tokens` that the model reads for a prompt, or for a source.

        An imported model's ids are its tokenizer's. They begin with a start token only if that
        adds one. A language model that was trained here always reads one.
        """
        tokenizer, (texts, _) = self.vocabulary.source, self._inputs(text, None)
        encode = tokenizer.encode_prompt if self.requests.is_text else tokenizer.encode
        each, public = map(encode, texts), tokenizer.public_ids()
        return _like(text, [Tokenized([public[n] for n in x], tokenizer.pieces(x)) for x in each])

    def logits(self, source: Texts, target: Texts | None = None) -> Any:
        """(positions, vocabulary), by the ids of `tokenize`. Row i predicts what follows token i.

        After a source, row 0 predicts the target's first token, and the last row its end.
        """
        found = teacher_forcing.logits(
            self.compiled, self.requests.for_logits(*self._inputs(source, target))
        )
        return _like(source, [x[:, self.vocabulary.target.own_ids()] for x in found])

    def embed(self, source: Texts) -> np.ndarray:
        """The encoder's summary of the sentence: (features,), or (sentences, features)."""
        self.require_pairs()
        if not self.only_graph("sentence embedding").has_encoder:
            raise UserError("This model has no encoder, and so no sentence embedding.")
        return _like(
            source, teacher_forcing.embed(self.compiled, self.requests.sources(_lines(source)))
        )

    # Search

    def translate(self, source: Texts, *, target_prefix: Texts = "", **options: Any) -> Any:
        """The best output's text."""
        n_bests = self.search(_lines(source), target_prefix=target_prefix, **options)
        return _like(source, [n_best[0].text for n_best in n_bests])

    def search(self, source: Texts, *, target_prefix: Texts = "", **options: Any) -> Any:
        """The `n_best` hypotheses, best first. A blank line gives one blank `Hypothesis`."""
        sources = _lines(source)
        prefixes = _one_each(sources, target_prefix, _lines, "prefixes")
        return _like(source, self.hypotheses(sources, self._options(options), prefixes))

    def generate(self, prompt: Texts = "", *, truncate_prompt: bool = False, **options: Any) -> Any:
        """The prompt and its best continuation, of up to `max_length` tokens or else 100.

        With `truncate_prompt`, a model reads only the end of a prompt that is too long for it.
        """
        require_new_tokens(options.get("max_length"))
        found = self.generations(_texts(prompt), self._options(options), 1, truncate_prompt)
        return _like(prompt, [n_best[0].text for n_best in found])

    def next_words(self, prompt: Texts, count: int = 10, *, truncate_prompt: bool = False) -> Any:
        """The likeliest, each as a pair of `word` and `probability`."""
        if not 1 <= count <= MAX_NEXT_WORDS:
            raise UserError(f"Ask for 1 to {MAX_NEXT_WORDS:,} next words, not {count}.")
        requests, found = self.requests.for_prompts(_texts(prompt), truncates=truncate_prompt), []
        for run, indices in self.compiled.groups(len(requests)):
            for _, ids, _ in (requests[index] for index in indices):
                window = self.requests.window_for(len(ids) + MOST_TOKENS - 1)
                found.append(next_words(run, ids, self.vocabulary.target, count, window))
        return _like(prompt, found)

    # Looking inside

    def attention(self, source: Texts, target: Texts | None = None, **options: Any) -> Any:
        """The weights as the model writes `target`, or its own output. Jupyter shows a viewer."""
        from attnlab.reports.viewer import Viewables

        require_attention(self)
        found = attention_maps(self, *self._inputs(source, target), self._options(options))
        return _like(source, Viewables(found))

    def heads(self) -> list[dict[str, Any]]:
        """Each head's pattern scores, as `attnlab heads --json` gives them."""
        from attnlab.analysis.heads import head_scores

        return head_scores(self).records()

    def activations(self, text: Texts, sites: Texts = "*", *, target: Texts | None = None) -> Any:
        """By each site's name, its output at every position of `logits`: (positions, features).

        A site is a head, as in "decoder:9.9", or "decoder:9.mixer", ".mlp" or ".residual". A *
        stands for any layer or any head.
        """
        names = interventions.site_names(self.only_graph("activations"), _names(sites))
        requests = self.requests.for_logits(*self._inputs(text, target))
        return _like(text, self.outputs(requests, names))

    def head_outputs(self, source: Texts, target: Texts | None = None) -> Any:
        """As `activations` for all heads, but at the positions of `score` and `attention`."""
        if self.requests.is_text != (target is None):
            raise UserError("Give a language model one text, and any other a source and a target.")
        requests = self.requests.for_attention(*self._inputs(source, target))
        return _like(
            source, self.outputs(requests, interventions.head_names(self.only_graph("heads")))
        )

    def logit_lens(self, source: Texts, target: Texts | None = None) -> Any:
        """(layers, positions, vocabulary): the `logits` if the decoder ended after each layer."""
        names = interventions.site_names(self.only_graph("layers"), ["decoder:*.residual"])
        found, ids = [], self.vocabulary.target.own_ids()
        requests = self.requests.for_logits(*self._inputs(source, target))
        for request, outputs in zip(requests, self.outputs(requests, names), strict=True):
            stream = np.concatenate([x[1 - len(request.tokens) :] for x in outputs.values()])
            logits = teacher_forcing.project(self.compiled, [stream], from_stream=True)
            found.append(logits[:, ids].reshape(len(names), -1, len(ids)))
        return _like(source, found)

    def attribution(
        self,
        clean: Texts,
        corrupt: Texts,
        answer: Texts,
        wrong: Texts,
        exact: bool = False,
        *,
        target_prefix: Texts = "",
    ) -> "Attribution":
        """By head, how much logit(answer) - logit(wrong) on the corrupt text rises if the head
        gives its output on the clean text instead. For several texts it is their mean.

        It is estimated from one backward pass, unless `exact`. After a source, the answer is the
        target's token that follows `target_prefix`.
        """
        from attnlab.analysis.attribution import head_effects
        from attnlab.reports.heads import Attribution

        texts = _texts(clean)
        given = {"corrupt texts": corrupt, "answers": answer, "wrong answers": wrong}
        columns = [_one_each(texts, own, _texts, name) for name, own in given.items()]
        prefixes = _one_each(texts, target_prefix, _lines, "prefixes")
        return Attribution(
            *head_effects(self, list(zip(texts, *columns, prefixes, strict=True)), exact)
        )

    # Changing it

    def intervene(self, *, without_heads: Texts = (), patch: Patch | None = None) -> "Model":
        """A changed model, which shares this one's weights and compiled code.

        Where two interventions meet at one site, the later counts. In one call, the ablation does.

        Args:
            without_heads: sites whose outputs are set to zero.
            patch: by a site's name, the outputs that replace its own, as `activations` gives them.
                It keeps its own where they hold NaN, and past their end. A list has one for each
                text of the calls that follow.
        """
        graph, changed = self.only_graph("heads"), copy.copy(self)
        removed = interventions.site_names(graph, _names(without_heads))
        changed._without = self._without + removed
        new = [
            {name: x for key, x in one.items() for name in interventions.site_names(graph, [key])}
            for one in _by_text(patch or {})
        ]
        patches = [
            interventions.overlaid(earlier, later, removed)
            for earlier, later in _side_by_side([list(self.requests.patches), new])
        ]
        changed.requests = dataclasses.replace(self.requests, patches=patches)
        arrays = [interventions.arrays(graph, changed._without, one) for one in patches]
        changed.compiled = self.compiled.under(arrays)
        return changed

    @property
    def params(self) -> dict[str, Any]:
        """The weights, by names such as "decoder.stack.layers.0.self_attention.query.kernel"."""
        graph = self.only_graph("parameters")
        return {name: graph.parameter(self.compiled.params[0], name) for name in graph.shapes}

    @property
    def module(self) -> Seq2Seq:
        """A Flax NNX module that holds the weights. Changing it leaves this model as it is."""
        return self.only_graph("module").bind(self.params | self.compiled.interventions[0])

    def with_params(self, params: Mapping[str, Any]) -> "Model":
        """A model with other weights for these names, and this one's for the rest."""
        shapes, changed = self.only_graph("parameters").shapes, copy.copy(self)
        new: dict[str, Any] = {name: np.array(x, np.float32) for name, x in params.items()}
        for name, array in new.items():
            if name not in shapes:
                raise UserError(f"There is no parameter {name!r}. `model.params` has the names.")
            if array.shape != shapes[name].shape or not np.isfinite(array).all():
                raise UserError(f"{name} needs finite numbers in the shape {shapes[name].shape}.")
        changed.compiled = copy.copy(self.compiled)
        changed.compiled.use([self.params | new])
        return changed

    def save(self, workdir: Location) -> None:
        """Writes its weights and settings as a new workdir, which can be loaded and fine-tuned."""
        if self._without or any(self.requests.patches):
            raise UserError("Interventions are not saved. Change the weights with with_params.")
        origin = self._workdir
        splits = {n: own for n in ("dev", "test") if origin and (own := origin.read_split(n))}
        parts = self.config, self.vocabulary, self.params, self._plugins, splits
        with (new := Workdir(workdir)).locked_for_a_model():
            save_model(new, *parts)

    # What follows is for attnlab's own commands and analyses. `first` is the number of the first
    # line, for messages and for seeding samples.

    def without_warnings(self) -> "Model":
        quiet = copy.copy(self)
        quiet.requests = dataclasses.replace(self.requests, warnings=None)
        return quiet

    def likelihoods(
        self, texts: list[str], targets: list[str] | None, first: int = 1, truncates: bool = False
    ) -> list[Likelihood]:
        requests = self.requests.for_scoring(texts, targets, first, truncates)
        pieces = self.vocabulary.target.pieces
        return [
            Likelihood(
                text, pieces(one.continuation), own.tolist(), float(own.sum()), bool(top.all())
            )
            for text, one, (own, top) in zip(
                targets or texts, requests, self._scores(requests), strict=True
            )
        ]

    def _scores(self, requests: list[Request]) -> list[TokenScores]:
        """Of continuations of any length."""
        parts = []
        for request in requests:
            own, given, tokens = [], len(request.prompt), request.tokens
            for span, repeats in self.requests.windows(request, reads_all=True):
                start = max(given, span.start + repeats + 1)
                own.append(
                    Request(
                        request.source,
                        tokens[span][: start - span.start],
                        tokens[start : span.stop],
                    )
                )
            parts.append(own)
        scores = iter(teacher_forcing.score(self.compiled, [*itertools.chain(*parts)]))
        return [
            TokenScores(*map(np.concatenate, zip(*(next(scores) for _ in own), strict=True)))
            for own in parts
        ]

    def hypotheses(
        self,
        sources: list[str],
        options: SearchOptions,
        prefixes: list[str] | None = None,
        first: int = 1,
        on_progress: OnProgress | None = None,
        expected: Sequence[int] | None = None,
    ) -> list[list[Hypothesis]]:
        pieces = self.vocabulary.target.pieces
        return [
            [Hypothesis(self.line(found.ids), pieces(found.ids), *found[1:]) for found in n_best]
            for n_best in self.search_ids(sources, options, prefixes, first, on_progress, expected)
        ]

    def search_ids(
        self,
        sources: list[str],
        options: SearchOptions,
        prefixes: list[str] | None = None,
        first: int = 1,
        on_progress: OnProgress | None = None,
        expected: Sequence[int] | None = None,
    ) -> list[list[TokenHypothesis]]:
        self.require_pairs()
        ids = self.requests.sources(sources, first)
        if self.compiled.graphs[0].labels:
            if any(prefixes or ()) or options.sample or options.n_best > 1:
                raise UserError(
                    "This model gives each token its likeliest label. Drop the prefix, sampling "
                    "and n_best."
                )
            return [[one] for one in teacher_forcing.likeliest_labels(self.compiled, ids)]
        forced = encode_lines(self.vocabulary.target, prefixes or [""] * len(ids), "Prefix", first)
        for number, prefix in enumerate(forced, start=first):
            if 0 < options.max_length < len(prefix) - 1:
                raise UserError(f"The prefix of line {number} is longer than max_length. Raise it.")
        real = [index for index, source in enumerate(ids) if source != [END]]
        if on_progress:
            on_progress(len(ids) - len(real))
        found = continuous_batching.search(
            self.compiled,
            [Request(ids[index], [START], forced[index][:-1]) for index in real],
            options,
            self.config.search,
            numbers=[first + index for index in real],
            expected=expected and [expected[index] for index in real],
            on_progress=on_progress,
        )
        by_line, blank = (
            dict(zip(real, found, strict=True)),
            TokenHypothesis([], [], 0.0, 0.0, True),
        )
        for index, n_best in by_line.items():
            if self.requests.warnings and n_best and not n_best[0].finished:
                self.requests.warnings.unfinished(first + index)
        return [by_line.get(index) or [blank] for index in range(len(ids))]

    def generations(
        self,
        prompts: list[str],
        options: SearchOptions,
        first: int = 1,
        truncates: bool = False,
        on_text: Callable[[str], Any] | None = None,
    ) -> list[list[Scored]]:
        """As `continuations`, with the prompt in each `text`."""
        requests = self.requests.for_prompts(prompts, None, first, truncates)
        shown = (
            [text.rstrip(" \t") for text in prompts] if self.vocabulary.target.tidies else prompts
        )
        on_new = on_text and (lambda text: on_text(shown[0] + text))
        return [
            [dataclasses.replace(one, text=prompt + one.text) for one in own]
            for prompt, own in zip(
                shown, self.continuations(requests, options, first, on_new), strict=True
            )
        ]

    def continuations(
        self,
        requests: list[Request],
        options: SearchOptions,
        first: int = 1,
        on_text: Callable[[str], Any] | None = None,
    ) -> list[list[Scored]]:
        """The n best. With one request, `on_text` is given the text so far after each token."""
        tokenizer = self.vocabulary.target
        count = options.max_length or max(DEFAULT_TOKENS, options.min_length)
        ends = () if tokenizer.tidies else (END, *tokenizer.other_ends)  # else END is a line break
        options = dataclasses.replace(options, max_length=count, ends=ends, writes_unknown=False)

        def scored(index: int, found: TokenHypothesis) -> Scored:
            written = [END if token in ends else token for token in found.ids]
            text = tokenizer.continuation(requests[index].prompt, written)
            return Scored(text, tokenizer.pieces(found.ids), found.token_log_probs, found.log_prob)

        n_bests = continuous_batching.search(
            self.compiled,
            requests,
            options,
            self.config.search,
            numbers=range(first - 1, first + len(requests)),
            window=self.requests.window_for(
                max((len(one.prompt) for one in requests), default=0) + count - 1
            ),
            on_step=(lambda found: on_text(scored(0, found).text)) if on_text else None,
        )
        return [[scored(index, found) for found in own] for index, own in enumerate(n_bests)]

    def outputs(self, requests: list[Request], names: list[str]) -> list[Outputs]:
        graph, found = self.compiled.graphs[0], list[Outputs]()
        require_positions([graph], requests)
        read = interventions.output_reader(graph, self.compiled.dtype)
        for run, indices in self.compiled.groups(len(requests)):
            for request in (requests[index] for index in indices):
                batch = batch_of([[request]], 1, power_of_2(max(16, request.length)))
                outputs = read(run.params[0] | run.interventions[0], batch)
                sizes, own = teacher_forcing.attention_sizes(graph, request), Outputs()
                for name in names:
                    own[name] = x = outputs[name][: sizes[name.partition(":")[0]][0]].view(
                        Activations
                    )
                    x.after_start = self.requests.is_started(request)
                found.append(own)
        return found

    def _inputs(self, source: Texts, target: Texts | None) -> tuple[list[str], list[str] | None]:
        """A language model gets its texts as they are, and any other gets each as one line."""
        read = _texts if self.requests.is_text else _lines
        texts = read(source)
        return texts, None if target is None else _one_each(texts, target, read, "targets")

    def line(self, ids: Sequence[int]) -> str:
        return " ".join(self.vocabulary.target.decode(ids).splitlines()).replace("\t", " ")

    def _options(self, given: dict[str, Any]) -> SearchOptions:
        return search_options(self.config.search, **given)

    def require_pairs(self) -> None:
        if self.requests.is_text:
            raise UserError("This is a language model, which has no source to read. Use generate.")

    def only_graph(self, needed_for: str) -> GraphDefinition:
        if len(self.compiled.graphs) > 1:
            raise UserError(f"An ensemble has no {needed_for} of its own. Give one workdir.")
        return self.compiled.graphs[0]


def _texts(texts: Texts) -> list[str]:
    listed = list(texts) if isinstance(texts, Iterable) and not isinstance(texts, str) else [texts]
    for text in listed:
        if not isinstance(text, str):
            raise UserError(f"Expected a text or a list of texts, but found {text!r}.")
    return listed


def _lines(texts: Texts) -> list[str]:
    numbered = enumerate(_texts(texts), start=1)
    return [clean(line, "The input", number).strip() for number, line in numbered]


def _names(names: Texts) -> list[str]:
    return [name for text in _texts(names) for name in text.split(",") if name]


def _like(given: Texts, results: Any) -> Any:
    return results[0] if isinstance(given, str) else results


def _one_each(
    texts: list[str], given: Texts, read: Callable[[Texts], list[str]], name: str
) -> list[str]:
    """A single text serves all."""
    others = read(given) * (len(texts) if isinstance(given, str) else 1)
    if len(others) != len(texts):
        raise UserError(f"There are {len(texts)} texts but {len(others)} {name}. Give one each.")
    return others


def _by_text(patch: Patch) -> list[dict[str, Any]]:
    """From a list of patches, or from one whose sites may each have a list of arrays."""
    if not isinstance(patch, Mapping):
        return list(map(dict, patch))
    columns = [
        list(x) if len(np.shape(x[:1] if hasattr(x, "__len__") else x)) == 3 else [x]
        for x in patch.values()
    ]
    return [dict(zip(patch, row, strict=True)) for row in _side_by_side(columns)] or [{}]


def _side_by_side(columns: list[list[Any]]) -> list[tuple[Any, ...]]:
    """A column of one is repeated."""
    if len(counts := {len(column) for column in columns} - {1}) > 1:
        raise UserError(
            f"The patches are for {min(counts)} and for {max(counts)} texts. Give as many."
        )
    count = max(counts, default=1)
    return list(zip(*(column * (count // len(column)) for column in columns), strict=True))
