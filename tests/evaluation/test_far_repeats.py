import numpy as np
import pytest

from attnlab.data.examples import Example
from attnlab.evaluation.evaluate import evaluate
from attnlab.inference.windows import far_repeats, sliding_windows
from tests.support import random_language_model


def _by_definition(tokens, first_visible):
    """`first_visible` gives the first token that the model reads when it predicts a token."""
    marks = []
    for end in range(len(tokens)):
        earlier = [j for j in range(2, end) if tokens[j - 2 : j + 1] == tokens[end - 2 : end + 1]]
        is_far = earlier and end - earlier[-1] > 32
        marks.append(bool(is_far and earlier[-1] - 2 >= first_visible(end)))
    return marks


@pytest.mark.parametrize("size", [64, 1000])
def test_a_far_repeat_has_its_earlier_trigram_in_the_same_window(size):
    tokens = np.random.default_rng(0).integers(4, size=300).tolist()
    windows = sliding_windows(300, size, size // 2)
    wanted = _by_definition(tokens, lambda end: next(x.start for x in windows if end < x.stop))
    assert far_repeats(tokens, windows).tolist() == wanted
    assert 10 < sum(wanted) < 200


def test_the_score_is_the_mean_loss_of_those_tokens():
    text = "".join(np.random.default_rng(0).choice([*"ab "], 120))
    model = random_language_model(data__window=128)
    losses = -np.array(model.score(text).token_log_probs)
    is_far = np.array(_by_definition(["start", *text], lambda end: 0)[1:])
    scores = evaluate(model._trained, [Example("", [text])], None).metrics
    assert scores["far_repeats"] == is_far.sum() > 0
    assert scores["repeats"] == pytest.approx(losses[is_far].mean(), rel=1e-5)
    assert "repeats" not in evaluate(model._trained, [Example("", [text[:20]])], None).metrics
