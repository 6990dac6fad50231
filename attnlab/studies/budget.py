"""A run's size and training compute before it has run, and how a study makes sizes equal."""

from typing import NamedTuple

from ml_collections import ConfigDict

from attnlab.config.layers import override
from attnlab.data.prepare import Preparation
from attnlab.data.vocabulary import Vocabulary
from attnlab.errors import UserError
from attnlab.kinds import kind_of
from attnlab.models.build import build_graph
from attnlab.models.flops import flops_per_token

FEED_FORWARD = "model.transformer.feed_forward"
_TOLERANCE = 0.01


class Budget(NamedTuple):
    """What one run takes if it trains for all its steps."""

    parameters: int
    tokens: int
    flops: float


def budget_of(config: ConfigDict, vocabulary: Vocabulary, preparation: Preparation) -> Budget:
    """Takes every batch to be full, so for pairs the tokens and the FLOPs are upper bounds."""
    graph = build_graph(config, *vocabulary.sizes)
    kind = kind_of(config)(config, vocabulary, [graph])
    tokens = config.train.steps * config.train.batch_tokens
    per_token = flops_per_token(graph, *kind.mean_lengths(preparation.some_rows))
    return Budget(graph.parameter_count, tokens, tokens * per_token)


def matching_feed_forward(config: ConfigDict, vocabulary: Vocabulary, wanted: int) -> int | None:
    """Finds the feed-forward width that gives a model the `wanted` number of parameters.

    It returns None if the model's own width is the best, and refuses a model that no width brings
    within 1%.
    """

    def parameters(width: int | None) -> int:
        changed = config if width is None else override(config, {FEED_FORWARD: width})
        return build_graph(changed, *vocabulary.sizes).parameter_count

    width, count = None, parameters(None)
    if count == wanted:
        return None
    # The count is linear in the width. It is constant in a model that is no Transformer.
    narrowest = parameters(1)
    if per_unit := parameters(2) - narrowest:
        nearest = max(1 + round((wanted - narrowest) / per_unit), 1)
        if abs((matched := narrowest + per_unit * (nearest - 1)) - wanted) < abs(count - wanted):
            width, count = nearest, matched
    if abs(count - wanted) <= _TOLERANCE * wanted:
        return width
    if not per_unit:
        reason = "It has no feed-forward net to resize, so change its width or its depth."
    elif narrowest > wanted:
        reason = f"Raise the baseline's {FEED_FORWARD}, or make this variant's mixers smaller."
    else:
        reason = f"A unit of {FEED_FORWARD} has {per_unit:,} parameters, so use larger models."
    raise UserError(
        f"It cannot be matched to the baseline's {wanted:,} parameters within {_TOLERANCE:.0%}: "
        f"the nearest is {count:,}. {reason}"
    )
