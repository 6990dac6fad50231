"""The public `Model`. It takes one text or a list, and hands the work to the layers below."""

# A text is itself an iterable of texts, so the two overloads of each method overlap.
# mypy: disable-error-code="overload-overlap"

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar, Unpack, overload

import jax
import numpy as np
from ml_collections import ConfigDict
from numpy.typing import ArrayLike

from attnlab.analysis.attribution import Case, head_effects
from attnlab.analysis.heads import HeadRecord, head_scores
from attnlab.analysis.maps import attention_maps, require_attention
from attnlab.errors import UserError
from attnlab.evaluation.evaluate import evaluate, named_test_set
from attnlab.evaluation.metrics import Scores
from attnlab.inference.interventions import Outputs, Patches, head_names, site_names, zip_by_text
from attnlab.inference.next_words import NextWord
from attnlab.models.graph import Params
from attnlab.models.seq2seq import Seq2Seq
from attnlab.reports.heads import Attribution
from attnlab.reports.viewer import Viewable, Viewables
from attnlab.runs.workdir import Workdir
from attnlab.search.options import SearchKeywords, SearchOptions, require_new_tokens, search_options
from attnlab.trained.loading import load_trained
from attnlab.trained.model import TrainedModel
from attnlab.trained.results import Hypothesis, Likelihood, Tokenized

Location = str | os.PathLike[str]
Texts = str | Iterable[str]
Result = TypeVar("Result")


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
    overrides: Mapping[str, object] | None = None,
) -> "Model":
    """Loads a trained model, or an ensemble of several workdirs that share a vocabulary.

    Args:
        checkpoint: "best", "last" or a step.
        average: takes the mean of this many best or last checkpoints.
        trust_code: runs the copies of plugins that the workdir holds.
        batch_size: how many sentences run at once. By default it is at most 64 a device, or 128 in
            greedy search.
        dtype: the type of the activations. "bfloat16" is for accelerators.
        precision: the precision of float32 matrix products on an accelerator: "default", "high" or
            "highest". By default it is the fastest in search, and the highest elsewhere.
        without_heads: heads whose outputs are set to zero, named as in "decoder:5.1".
        overrides: other settings for the trained weights, as in `{"model.window.size": 64}`.
    """
    paths = [workdir] if isinstance(workdir, str | os.PathLike) else workdir
    trained = load_trained(
        list(map(Workdir, paths)),
        checkpoint=checkpoint,
        average=average,
        trust_code=trust_code,
        batch_size=batch_size,
        dtype=dtype,
        precision=precision,
        without_heads=_site_patterns(without_heads),
        overrides=overrides,
    )
    return Model(trained)


class Model:
    """A model that `load` returns. A method gives one result for one text, and a list for a list.

    `options` are the search flags of `attnlab translate`, such as `beam_size=5`. Where a method
    takes a source and a target, a language model takes one text.
    """

    def __init__(self, trained: TrainedModel) -> None:
        self._trained = trained

    @property
    def config(self) -> ConfigDict:
        """The run's settings."""
        return self._trained.config

    # Teacher forcing

    @overload
    def score(
        self, source: str, target: str | None = None, *, truncate_prompt: bool = False
    ) -> Likelihood: ...
    @overload
    def score(
        self, source: Iterable[str], target: Texts | None = None, *, truncate_prompt: bool = False
    ) -> list[Likelihood]: ...
    def score(
        self, source: Texts, target: Texts | None = None, *, truncate_prompt: bool = False
    ) -> Likelihood | list[Likelihood]:
        """Scores a target given its source, or a continuation given its prompt.

        A language model also scores a text alone: just its tokens, after one start token.
        """
        texts, targets = self._inputs(source, target)
        return _like(source, self._trained.likelihoods(texts, targets, 1, truncate_prompt))

    def evaluate(self, corpus: Location | None = None, **options: Unpack[SearchKeywords]) -> Scores:
        """Returns what `attnlab evaluate --json` prints, by default for the run's test set."""
        test_set = named_test_set(self._trained, str(corpus or ""))
        evaluation = evaluate(self._trained, test_set.examples, self._options(options))
        return test_set.split_entry() | evaluation.metrics

    @overload
    def tokenize(self, text: str) -> Tokenized: ...
    @overload
    def tokenize(self, text: Iterable[str]) -> list[Tokenized]: ...
    def tokenize(self, text: Texts) -> Tokenized | list[Tokenized]:
        """Returns the `ids` and `tokens` that the model reads for a prompt, or for a source.

        An imported model's ids are its tokenizer's. They begin with a start token only if that
        tokenizer adds one. A language model that was trained here always reads a start token.
        """
        return _like(text, self._trained.tokenize(self._cleaned(text)))

    @overload
    def logits(self, source: str, target: str | None = None) -> np.ndarray: ...
    @overload
    def logits(self, source: Iterable[str], target: Texts | None = None) -> list[np.ndarray]: ...
    def logits(self, source: Texts, target: Texts | None = None) -> np.ndarray | list[np.ndarray]:
        """Returns an array (positions, vocabulary), in which row i predicts what follows token i.

        The columns are the ids of `tokenize`. After a source, row 0 predicts the target's first
        token, and the last row predicts its end.
        """
        return _like(source, self._trained.logits(*self._inputs(source, target)))

    def apply(self, params: Mapping[str, ArrayLike], ids: ArrayLike) -> jax.Array:
        """Computes a language model's logits as a JAX function of `params`, for a loss of your own.

        `ids` are those of `tokenize`, as (length,) or (batch, length). The result has one more
        axis, the vocabulary, and at position i it predicts what follows token i. A weight that
        `params` lacks keeps this model's value. There is no dropout.
        """
        return self._trained.apply(params, ids)

    def embed(self, source: Texts) -> np.ndarray:
        """Returns the encoder's summary of a sentence: (features,), or (sentences, features)."""
        vectors = self._trained.embed(self._cleaned(source))
        return vectors[0] if isinstance(source, str) else vectors

    # Search

    @overload
    def translate(
        self, source: str, *, target_prefix: str = "", **options: Unpack[SearchKeywords]
    ) -> str: ...
    @overload
    def translate(
        self, source: Iterable[str], *, target_prefix: Texts = "", **options: Unpack[SearchKeywords]
    ) -> list[str]: ...
    def translate(
        self, source: Texts, *, target_prefix: Texts = "", **options: Unpack[SearchKeywords]
    ) -> str | list[str]:
        """Returns the text of the best output."""
        n_bests = self.search(_texts(source), target_prefix=target_prefix, **options)
        return _like(source, [n_best[0].text for n_best in n_bests])

    @overload
    def search(
        self, source: str, *, target_prefix: str = "", **options: Unpack[SearchKeywords]
    ) -> list[Hypothesis]: ...
    @overload
    def search(
        self, source: Iterable[str], *, target_prefix: Texts = "", **options: Unpack[SearchKeywords]
    ) -> list[list[Hypothesis]]: ...
    def search(
        self, source: Texts, *, target_prefix: Texts = "", **options: Unpack[SearchKeywords]
    ) -> list[Hypothesis] | list[list[Hypothesis]]:
        """Returns the `n_best` hypotheses, best first. A blank line gives one blank hypothesis."""
        sources = self._cleaned(source)
        prefixes = self._trained.kind.cleaned(_one_per_text(sources, target_prefix, "prefixes"))
        return _like(source, self._trained.hypotheses(sources, self._options(options), prefixes))

    @overload
    def generate(
        self, prompt: str = "", *, truncate_prompt: bool = False, **options: Unpack[SearchKeywords]
    ) -> str: ...
    @overload
    def generate(
        self,
        prompt: Iterable[str],
        *,
        truncate_prompt: bool = False,
        **options: Unpack[SearchKeywords],
    ) -> list[str]: ...
    def generate(
        self,
        prompt: Texts = "",
        *,
        truncate_prompt: bool = False,
        **options: Unpack[SearchKeywords],
    ) -> str | list[str]:
        """Returns the prompt and its best continuation, of up to `max_length` tokens or else 100.

        With `truncate_prompt`, the model reads only the end of a prompt that is too long for it.
        """
        require_new_tokens(options.get("max_length"))
        search = self._options(options)
        n_bests = self._trained.generations(_texts(prompt), search, 1, truncate_prompt)
        return _like(prompt, [n_best[0].text for n_best in n_bests])

    @overload
    def next_words(
        self, prompt: str, count: int = 10, *, truncate_prompt: bool = False
    ) -> list[NextWord]: ...
    @overload
    def next_words(
        self, prompt: Iterable[str], count: int = 10, *, truncate_prompt: bool = False
    ) -> list[list[NextWord]]: ...
    def next_words(
        self, prompt: Texts, count: int = 10, *, truncate_prompt: bool = False
    ) -> list[NextWord] | list[list[NextWord]]:
        """Returns the `count` likeliest next words, each with its probability."""
        return _like(prompt, self._trained.next_words(_texts(prompt), count, truncate_prompt))

    # Looking inside

    @overload
    def attention(
        self, source: str, target: str | None = None, **options: Unpack[SearchKeywords]
    ) -> Viewable: ...
    @overload
    def attention(
        self, source: Iterable[str], target: Texts | None = None, **options: Unpack[SearchKeywords]
    ) -> Viewables: ...
    def attention(
        self, source: Texts, target: Texts | None = None, **options: Unpack[SearchKeywords]
    ) -> Viewable | Viewables:
        """Returns the attention weights as the model writes `target`, or else its best output.

        The result is a `SentenceAttention`, which Jupyter shows in the viewer.
        """
        require_attention(self._trained)
        texts, targets = self._inputs(source, target)
        sentences = Viewables(attention_maps(self._trained, texts, targets, self._options(options)))
        return sentences[0] if isinstance(source, str) else sentences

    def heads(self) -> list[HeadRecord]:
        """Returns each head's pattern scores, as `attnlab heads --json` prints them."""
        return head_scores(self._trained).records()

    @overload
    def activations(
        self, text: str, sites: Texts = "*", *, target: str | None = None
    ) -> Outputs: ...
    @overload
    def activations(
        self, text: Iterable[str], sites: Texts = "*", *, target: Texts | None = None
    ) -> list[Outputs]: ...
    def activations(
        self, text: Texts, sites: Texts = "*", *, target: Texts | None = None
    ) -> Outputs | list[Outputs]:
        """Maps each site's name to its outputs (positions, features), at the positions of `logits`.

        A site is a head, as in "decoder:9.9", or "decoder:9.mixer", ".mlp" or ".residual". A *
        stands for any layer or any head.
        """
        names = site_names(self._trained.single_graph("activations"), _site_patterns(sites))
        requests = self._trained.kind.logit_requests(*self._inputs(text, target))
        return _like(text, self._trained.site_outputs(requests, names))

    @overload
    def head_outputs(self, source: str, target: str | None = None) -> Outputs: ...
    @overload
    def head_outputs(self, source: Iterable[str], target: Texts | None = None) -> list[Outputs]: ...
    def head_outputs(self, source: Texts, target: Texts | None = None) -> Outputs | list[Outputs]:
        """Maps every head's name to its outputs, at the positions of `score` and `attention`."""
        names = head_names(self._trained.single_graph("heads"))
        requests = self._trained.kind.attention_requests(*self._inputs(source, target))
        return _like(source, self._trained.site_outputs(requests, names))

    @overload
    def logit_lens(self, source: str, target: str | None = None) -> np.ndarray: ...
    @overload
    def logit_lens(
        self, source: Iterable[str], target: Texts | None = None
    ) -> list[np.ndarray]: ...
    def logit_lens(
        self, source: Texts, target: Texts | None = None
    ) -> np.ndarray | list[np.ndarray]:
        """Returns the logits as if each layer were the last: (layers, positions, vocabulary)."""
        return _like(source, self._trained.logit_lens(*self._inputs(source, target)))

    def attribution(
        self,
        clean: Texts,
        corrupt: Texts,
        answer: Texts,
        wrong: Texts,
        exact: bool = False,
        *,
        target_prefix: Texts = "",
    ) -> Attribution:
        """Measures how much each head contributes to choosing the answer over the wrong token.

        A head's effect is the rise of logit(answer) - logit(wrong) on the corrupt text when that
        head gives its output on the clean text instead. For several texts it is the mean. It is
        estimated from one backward pass, unless `exact`. After a source, the answer is the target
        token that follows `target_prefix`.
        """
        texts = _texts(clean)
        cases = map(
            Case,
            texts,
            _one_per_text(texts, corrupt, "corrupt texts"),
            _one_per_text(texts, answer, "answers"),
            _one_per_text(texts, wrong, "wrong answers"),
            self._trained.kind.cleaned(_one_per_text(texts, target_prefix, "prefixes")),
        )
        return Attribution(*head_effects(self._trained, list(cases), exact))

    # Changing it

    def intervene(
        self, *, without_heads: Texts = (), patch: Patches | Sequence[Patches] | None = None
    ) -> "Model":
        """Returns a changed model, which shares this one's weights and compiled code.

        Where two interventions meet at one site, the later one counts. Within one call, removing a
        site overrules patching it.

        Args:
            without_heads: sites whose outputs are set to zero.
            patch: maps a site's name to the outputs that replace the site's, in the form that
                `activations` gives. Where they hold NaN, and past their end, the site keeps its
                outputs. A list has one patch for each text of the calls that follow.
        """
        return Model(self._trained.intervene(_site_patterns(without_heads), _by_text(patch or {})))

    @property
    def params(self) -> Params:
        """The weights, by names such as "decoder.stack.layers.0.self_attention.query.kernel"."""
        return self._trained.params

    @property
    def module(self) -> Seq2Seq:
        """A Flax NNX module that holds the weights. Changing it leaves this model as it is."""
        graph = self._trained.single_graph("module")
        return graph.bind(self.params | self._trained.compiled.interventions[0])

    def with_params(self, params: Mapping[str, ArrayLike]) -> "Model":
        """Returns a model with other weights for these names, and this one's for the rest."""
        return Model(self._trained.with_params(params))

    def save(self, workdir: Location) -> None:
        """Writes the weights and settings as a new workdir, which can be loaded and fine-tuned."""
        self._trained.save(Workdir(workdir))

    def _cleaned(self, texts: Texts) -> list[str]:
        return self._trained.kind.cleaned(_texts(texts))

    def _inputs(self, source: Texts, target: Texts | None) -> tuple[list[str], list[str] | None]:
        texts = self._cleaned(source)
        if target is None:
            return texts, None
        return texts, self._cleaned(_one_per_text(texts, target, "targets"))

    def _options(self, given: SearchKeywords) -> SearchOptions:
        return search_options(self.config.search, **given)


def _texts(texts: Texts) -> list[str]:
    listed = list(texts) if isinstance(texts, Iterable) and not isinstance(texts, str) else [texts]
    for text in listed:
        if not isinstance(text, str):
            raise UserError(f"Expected a text or a list of texts, but found {text!r}.")
    return listed


def _site_patterns(patterns: Texts) -> list[str]:
    return [pattern for text in _texts(patterns) for pattern in text.split(",") if pattern]


def _like(given: Texts, results: list[Result]) -> Result | list[Result]:
    """Unwraps the single result if the user gave a single text."""
    return results[0] if isinstance(given, str) else results


def _one_per_text(texts: list[str], given: Texts, name: str) -> list[str]:
    """Matches further arguments to the texts. A single one serves all texts."""
    others = [given] * len(texts) if isinstance(given, str) else _texts(given)
    if len(others) != len(texts):
        raise UserError(f"There are {len(texts)} texts but {len(others)} {name}. Give one each.")
    return others


def _by_text(patch: Patches | Sequence[Patches]) -> Sequence[Patches]:
    """Splits a patch into one for each text, if a site has a list of arrays instead of one."""
    if not isinstance(patch, Mapping):
        return patch
    columns = [_arrays_by_text(outputs) for outputs in patch.values()]
    return [dict(zip(patch, row, strict=True)) for row in zip_by_text(*columns)] or [{}]


def _arrays_by_text(outputs: ArrayLike) -> list[ArrayLike]:
    is_list = isinstance(outputs, Sequence) or np.ndim(outputs) > 0
    if is_list and np.ndim(outputs[:1]) == 3:  # type: ignore[index]
        return list(outputs)  # type: ignore[arg-type]
    return [outputs]
