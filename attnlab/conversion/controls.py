"""The two untrained models that a conversion has to beat. Both keep the parent's weights."""

from collections.abc import Mapping, Sequence

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Int, PyTree

from attnlab.attention import Call, Heads, Mixed, Mixer, MixerContext, MixerSpec, SelfAttention
from attnlab.attention.core import Weights
from attnlab.attention.eviction import Streaming
from attnlab.attention.heads import Extras
from attnlab.attention.layer import States
from attnlab.attention.mixers import MIXERS, Tokens, bound_cache
from attnlab.config.layers import Origin, override
from attnlab.conversion.plan import MIXERS_KEY, Plan
from attnlab.models.build import build_graph
from attnlab.models.graph import GraphDefinition
from attnlab.runs.config import resolve
from attnlab.runs.plugins import registries_restored
from attnlab.trained.model import TrainedModel

_FEWEST_KEYS = 2  # the first token's and the query's own


class NoMixer(Mixer):
    """Writes nothing, and keeps no state."""

    has_scores = False

    def initial_state(self, batch: int, capacity: int, dtype: DTypeLike) -> PyTree:
        return ()

    def mix(
        self, x: States, segments: Tokens, positions: Tokens, state: PyTree, context: MixerContext
    ) -> Mixed:
        return Mixed(jnp.zeros_like(x), state)


class _FirstAndRecent(Streaming):
    renumbers = False  # every key keeps its position in the text


class WindowWithSink(SelfAttention):
    """A query sees `size` keys: the first token's, as an attention sink, and the last ones."""

    def __init__(
        self, features: int, spec: MixerSpec, *, size: int = _FEWEST_KEYS, rngs: nnx.Rngs
    ) -> None:
        super().__init__(features, spec, rngs=rngs)
        self.size = size
        bound_cache(self, size, _FirstAndRecent(sinks=1))

    def queries(self, x: States, call: Call) -> Heads:
        call.extras["is_first"] = (call.positions == 0)[:, None, :, None]
        return super().queries(x, call)

    def score_mod(
        self, scores: Weights, q: Extras, k: Extras, distance: Int[Array, "1 query key"]
    ) -> Weights:
        is_recent = -distance < self.size - 1
        return jnp.where(is_recent | k["is_first"].mT, scores, -jnp.inf)


def without_mixers(parent: TrainedModel, plan: Plan, layers: Sequence[int]) -> TrainedModel:
    return _changed(parent, _graph(parent, plan, layers, NoMixer, {}))


def with_windows(
    parent: TrainedModel, plan: Plan, layers: Sequence[int], state_bytes: int
) -> tuple[TrainedModel, int | None]:
    """Gives these layers the smallest window with which the model's state has `state_bytes`.

    Also returns the window's size. That is None, and the model is the parent, if the parent's state
    is no larger.
    """

    def graph_with(size: int) -> GraphDefinition:
        return _graph(parent, plan, layers, WindowWithSink, {"model.control.size": size})

    least, one_more = (graph_with(_FEWEST_KEYS + n).state_bytes(0, plan.window) for n in (0, 1))
    size = _FEWEST_KEYS + max(-((least - state_bytes) // (one_more - least)), 0)
    if size >= plan.window or state_bytes >= parent.graph.state_bytes(0, plan.window):
        return parent, None
    return _changed(parent, graph_with(size)), size


def _graph(
    parent: TrainedModel,
    plan: Plan,
    layers: Sequence[int],
    mixer: type[Mixer],
    settings: Mapping[str, object],
) -> GraphDefinition:
    changes = {MIXERS_KEY: plan.pattern(layers, "control"), **settings}
    if mixer is NoMixer and len(layers) == len(
        plan.parents_mixers
    ):  # no scores are left for a bias
        is_bias = parent.config.model.transformer.positions in ("alibi", "relative")
        changes |= {"model.transformer.positions": "none"} if is_bias else {}
    with registries_restored():
        MIXERS.classes["control"] = mixer
        config = resolve(override(parent.config, changes, Origin.STORED))
        return build_graph(config, *parent.vocabulary.sizes)


def _changed(parent: TrainedModel, graph: GraphDefinition) -> TrainedModel:
    compiled = parent.compiled.with_relative(graph, {})
    return TrainedModel.of(parent.config, parent.vocabulary, compiled)
