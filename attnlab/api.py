"""`train` and `load`, for programs and notebooks."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from attnlab.analysis.heads import head_scores
from attnlab.analysis.maps import attention_maps, require_attention
from attnlab.data.pairs import Pair
from attnlab.data.readers.text import clean
from attnlab.errors import UserError
from attnlab.inference.loading import load_model
from attnlab.inference.model import TrainedModel
from attnlab.models.seq2seq import Seq2Seq
from attnlab.reports.viewer import Viewables
from attnlab.runs.config import load_config
from attnlab.runs.workdir import Workdir
from attnlab.search.options import SearchOptions, search_options

Location = str | os.PathLike[str]
Texts = str | Iterable[str]


def train(config: ConfigDict | Location, workdir: Location) -> dict[str, Any]:
    """Trains or resumes, and returns the content of `results.json`.

    `config` is a config, a preset's name or a config file.
    """
    from attnlab.training import run  # loading a model needs none of this

    if isinstance(config, str | os.PathLike):
        config = load_config(config)
    return run.train(config, Workdir(workdir))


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
            By default the highest in `score`, and the fastest elsewhere.
        without_heads: heads whose outputs are set to zero, named as in "decoder:5.1".
        overrides: other settings for the trained weights, as in `{"model.window.size": 64}`.
    """
    paths = [workdir] if isinstance(workdir, str | os.PathLike) else list(workdir)
    return Model(
        load_model(
            paths,
            checkpoint=checkpoint,
            average=average,
            trust_code=trust_code,
            batch_size=batch_size,
            dtype=dtype,
            precision=precision,
            without_heads=_heads(without_heads),
            overrides=overrides,
        )
    )


class Model:
    """Made by `load`. Each method takes one text or several, and gives one result or a list.

    `options` are the search flags of `attnlab translate`, such as `beam_size=5`. A language model
    has `generate`, `next_words`, and `score` and `attention` without a target.
    """

    def __init__(self, model: TrainedModel) -> None:
        self._model = model

    @property
    def config(self) -> ConfigDict:
        """The run's settings."""
        return self._model.config

    @property
    def params(self) -> dict[str, Any]:
        """The weights, by names such as "decoder.stack.layers.0.self_attention.query.kernel"."""
        self._model.require_one_model("parameters")
        (graph,), (params,) = self._model.engine.graphs, self._model.engine.params
        return {name: graph.parameter(params, name) for name in graph.shapes}

    @property
    def module(self) -> Seq2Seq:
        """A Flax NNX module that holds the weights. Changing it leaves this model as it is."""
        self._model.require_one_model("module")
        (graph,), (params,) = self._model.engine.graphs, self._model.engine.params
        interventions = {name: x for name, x in params.items() if not name.endswith(".T")}
        return graph.bind(interventions | self.params)

    def generate(self, prompt: Texts = "", **options: Any) -> Any:
        """The prompt and its best continuation, of `max_length` tokens or else 100."""
        found = self._model.generate(_texts(prompt), self._options(options))
        return _like(prompt, [n_best[0].text for n_best in found])

    def next_words(self, prompt: Texts, count: int = 10) -> Any:
        """The likeliest, each as a pair of `word` and `probability`."""
        return _like(prompt, [self._model.next_words(text, count) for text in _texts(prompt)])

    def translate(self, source: Texts, *, target_prefix: Texts = "", **options: Any) -> Any:
        """The best output's text."""
        sources = _lines(source)
        n_bests = self.search(sources, target_prefix=target_prefix, **options)
        return _like(source, [n_best[0].text for n_best in n_bests])

    def search(self, source: Texts, *, target_prefix: Texts = "", **options: Any) -> Any:
        """The `n_best` hypotheses, best first.

        Each has `text`, `tokens`, `token_log_probs`, `log_prob`, `score` and `finished`.
        """
        sources, prefixes = _lines(source), _lines(target_prefix)
        prefixes *= len(sources) if isinstance(target_prefix, str) else 1
        _require_one_each(sources, prefixes, "prefixes")
        return _like(source, self._model.search(sources, self._options(options), prefixes))

    def score(self, source: Texts, target: Texts | None = None) -> Any:
        """The target's `log_prob`, with its `tokens` and `token_log_probs`."""
        if target is None:
            if not self._model.running_text:
                raise UserError("This model scores a target for a source. Give both.")
            return _like(source, self._model.score([Pair("", line) for line in _lines(source)]))
        self._model.require_pairs()
        sources, targets = _lines(source), _lines(target)
        _require_one_each(sources, targets, "targets")
        return _like(source, self._model.score(list(map(Pair, sources, targets))))

    def attention(self, source: Texts, target: Texts | None = None, **options: Any) -> Any:
        """The weights as the model writes `target`, or its own output. Jupyter shows a viewer."""
        sources, targets = _lines(source), None if target is None else _lines(target)
        if targets is not None:
            _require_one_each(sources, targets, "targets")
        require_attention(self._model)
        found = attention_maps(self._model, sources, targets, self._options(options))
        return _like(source, Viewables(found))

    def embed(self, source: Texts) -> np.ndarray:
        """The encoder's summary of the sentence: (features,), or (sentences, features)."""
        return _like(source, self._model.embed(_lines(source)))

    def heads(self) -> list[dict[str, Any]]:
        """Each head's pattern scores, as `attnlab heads --json` gives them."""
        return head_scores(self._model).records()

    def head_outputs(self, source: str, target: str | None = None) -> dict[str, np.ndarray]:
        """By each head's name, its output at every position: (positions, head features).

        The positions are the queries of `attention(source, target)`.
        """
        if self._model.running_text != (target is None):
            raise UserError("Give a language model one text, and any other a source and a target.")
        return self._model.head_outputs(
            Pair(*_lines(["", source] if target is None else [source, target]))
        )

    def intervene(
        self, *, without_heads: Texts = (), patch: Mapping[str, Any] | None = None
    ) -> "Model":
        """A changed model, which shares this one's weights and compiled code.

        Args:
            without_heads: heads whose outputs are set to zero.
            patch: by a head's name, the outputs that replace its own, as `head_outputs` gives
                them. It keeps its own where they hold NaN, and past their end.
        """
        return Model(self._model.intervened(_heads(without_heads), patch or {}))

    def _options(self, given: dict[str, Any]) -> SearchOptions:
        return search_options(self.config.search, **given)


def _texts(texts: Texts) -> list[str]:
    listed = list(texts) if isinstance(texts, Iterable) and not isinstance(texts, str) else [texts]
    for text in listed:
        if not isinstance(text, str):
            raise UserError(f"Expected a text or a list of texts, but found {text!r}.")
    return listed


def _heads(names: Texts) -> list[str]:
    return [name for text in _texts(names) for name in text.split(",") if name]


def _lines(texts: Texts) -> list[str]:
    numbered = enumerate(_texts(texts), start=1)
    return [clean(line, "The input", number).strip() for number, line in numbered]


def _like(given: Texts, results: Any) -> Any:
    return results[0] if isinstance(given, str) else results


def _require_one_each(sources: list[str], others: list[str], name: str) -> None:
    if len(sources) != len(others):
        raise UserError(
            f"There are {len(sources)} sources but {len(others)} {name}. Give one each."
        )
