"""When a run ends: it has solved its task, has stopped improving, or has taken all its steps."""

from ml_collections import ConfigDict

from attnlab.evaluation.metrics import METRICS
from attnlab.runs.checkpoints import History

SOLVED, STALLED, OUT_OF_STEPS = "train.stop_at", "train.patience", "train.steps"


def cost_of(metric: str, score: float) -> float:
    """Turns a score into a number of which less is better."""
    return -score if METRICS[metric].higher_is_better else score


def is_solved(train: ConfigDict, cost: float) -> bool:
    if train.stop_at is None or train.teacher:
        return False
    return cost <= cost_of(train.metric, train.stop_at)


def stop_reason(train: ConfigDict, history: History) -> str | None:
    """Names the setting that has ended the run for good, if one has."""
    if any(is_solved(train, row["cost"]) for row in history.evaluations):
        return SOLVED
    if history.step >= train.steps:
        return OUT_OF_STEPS
    is_cooling = history.cooling_since and history.step < last_step(train, history)
    return STALLED if has_stalled(train, history) and not is_cooling else None


def last_step(train: ConfigDict, history: History) -> int:
    """The step at which the run ends, unless a dev score ends it sooner."""
    if not history.cooling_since:
        return train.steps
    return min(history.cooling_since + train.cooldown_steps, train.steps)


def cooling_factor(train: ConfigDict, history: History) -> float:
    """The factor on the learning rate of the next step, which falls to 0 over a cool-down."""
    if not history.cooling_since:
        return 1.0
    return 1 - (history.step - history.cooling_since) / train.cooldown_steps


def has_stalled(train: ConfigDict, history: History) -> bool:
    return bool(history.cooling_since) or 0 < train.patience <= history.stale_evaluations


def is_progress(train: ConfigDict, history: History) -> bool:
    """Whether the latest dev score restores the run's patience.

    With `train.min_delta`, small gains add up until they are that much better than the last score
    that counted.
    """
    if not train.min_delta:
        return history.ranked_steps(extra=False)[0] == history.step
    *earlier, latest = (row["cost"] for row in history.evaluations if "extra" not in row)
    counted = earlier[: len(earlier) - history.stale_evaluations]
    return not counted or latest <= min(counted) - train.min_delta
