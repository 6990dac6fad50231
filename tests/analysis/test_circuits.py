"""Activations, patches, the logit lens and attribution."""

import functools
import itertools

import numpy as np
import pytest

import attnlab
from tests.support import IMPORTED, LSTM, TRANSFORMER, model, random_language_model

GPT2 = IMPORTED / "imported_gpt2"
CLEAN, CORRUPT = "ab ba ab", "ba ba bb"


@functools.cache
def _hybrid():
    return random_language_model(model__decoder__mixers="gated_linear,attention", data__window=16)


def test_the_stream_is_the_sum_of_what_layers_write_and_the_lens_ends_at_the_logits():
    found = _hybrid().activations(CLEAN, ["decoder:*.residual", "decoder:1.mixer,decoder:1.mlp"])
    assert found["decoder:1.mlp"].shape == (len(_hybrid().tokenize(CLEAN).ids), 8)
    written = found["decoder:0.residual"] + found["decoder:1.mixer"] + found["decoder:1.mlp"]
    np.testing.assert_allclose(found["decoder:1.residual"], written, atol=1e-5)
    assert list(_hybrid().activations(CLEAN, "decoder:1.*")) == [f"decoder:1.{n}" for n in range(4)]

    lens = _hybrid().logit_lens(CLEAN)
    np.testing.assert_allclose(lens[1], _hybrid().logits(CLEAN), atol=1e-4)
    without = _hybrid().intervene(without_heads="decoder:1.mixer,decoder:1.mlp")
    np.testing.assert_allclose(lens[0], without.logits(CLEAN), atol=1e-4)


def _interventions(site):
    """By name: the arguments of `intervene`, and what the site then gives, NaN where unchanged."""
    other = np.array(_hybrid().activations(CORRUPT, site)[site])
    with_gaps = np.where(np.arange(len(other))[:, None] % 2, np.nan, 2 * other)
    short = np.pad(-other[:4], [(0, len(other) - 4), (0, 0)], constant_values=np.nan)
    return {
        "ablation": ({"without_heads": site}, 0 * other),
        "patch": ({"patch": {site: other}}, other),
        "patch with gaps": ({"patch": {site: with_gaps}}, with_gaps),
        "short patch": ({"patch": {site: -other[:4]}}, short),
        "both in one call": ({"without_heads": site, "patch": {site: other}}, 0 * other),
    }


@pytest.mark.parametrize("site", ["decoder:0.1", "decoder:1.2", "decoder:1.mlp"])
def test_each_intervention_counts_on_top_of_each_other_one(site):
    untouched, interventions = _hybrid().activations(CLEAN, site)[site], _interventions(site)
    for names in itertools.product(interventions, repeat=2):
        changed, wanted = _hybrid(), untouched
        for arguments, outputs in map(interventions.get, names):
            changed, wanted = (
                changed.intervene(**arguments),
                np.where(np.isnan(outputs), wanted, outputs),
            )
        by_one_patch = _hybrid().intervene(patch={site: wanted})
        np.testing.assert_allclose(
            changed.logits(CLEAN), by_one_patch.logits(CLEAN), atol=1e-5, err_msg=str(names)
        )


def test_removing_heads_counts_after_all_heads_are_patched():
    patched = _hybrid().intervene(patch=_hybrid().activations(CLEAN))
    first, second = (x.intervene(without_heads="decoder:1.*") for x in (patched, _hybrid()))
    assert first.score(CLEAN).log_prob == pytest.approx(second.score(CLEAN).log_prob, abs=1e-4)
    assert first.score(CLEAN).log_prob != pytest.approx(patched.score(CLEAN).log_prob, abs=1e-2)


def test_each_text_may_have_its_own_patch():
    own, site = _hybrid(), "decoder:0.residual"
    each = own.activations([CLEAN, CORRUPT], site)
    for patch in (each[::-1], {site: [one[site] for one in each[::-1]]}):
        swapped = own.intervene(patch=patch)
        np.testing.assert_allclose(
            swapped.logits([CLEAN, CORRUPT]), own.logits([CORRUPT, CLEAN]), atol=1e-4
        )
    with pytest.raises(attnlab.UserError, match="each of 2 texts"):
        swapped.score(CLEAN)


@pytest.mark.slow
def test_a_patch_lands_on_its_own_tokens_or_is_refused():
    """GPT-2 reads a start token before a whole text, and none before a prompt."""
    own, text = model(GPT2), "head ace bee"
    prompted, whole = (
        own.intervene(patch=x) for x in (own.activations(text), own.head_outputs(text))
    )
    assert prompted.generate(text, max_length=5) == own.generate(text, max_length=5)
    assert whole.score(text).log_prob == pytest.approx(own.score(text).log_prob, abs=1e-4)
    for call in (whole.generate, whole.next_words, whole.logits):
        with pytest.raises(attnlab.UserError, match=r"Take it with model\.activations"):
            call(text)
    with pytest.raises(attnlab.UserError, match=r"Take it with model\.head_outputs"):
        prompted.score(text)
    for call in (lambda: whole.score(text * 20), lambda: prompted.generate(text, max_length=70)):
        with pytest.raises(attnlab.UserError, match="past the context of 64"):
            call()


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("kind", ["language model", "transformer", "lstm"])
def test_attribution(kind, tmp_path):
    own = {"transformer": model(TRANSFORMER), "lstm": model(LSTM)}.get(kind) or _hybrid()
    case = (CLEAN, CORRUPT, "a", "b") if kind == "language model" else ("a b c", "a b d", "c", "d")
    answer, wrong = (
        own.tokenize(word).ids[-1 if kind == "language model" else 0] for word in case[2:]
    )

    def metric(patch, share=1.0):
        """With `share` of the way from the corrupt to the clean outputs."""
        mixed = {name: (1 - share) * corrupt[name] + share * clean[name] for name in patch}
        logits = own.intervene(patch=mixed).logits(case[1])[-1]
        return logits[answer] - logits[wrong]

    clean, corrupt = own.activations(case[:2])
    exact, estimate = (own.attribution(*case, exact=exact) for exact in (True, False))
    assert exact.corrupt == pytest.approx(metric([]), abs=1e-4) == estimate.corrupt
    assert max(map(abs, exact.values())) > 0.005
    for name in clean:
        assert exact[name] == pytest.approx(metric([name]) - metric([]), abs=1e-4)
        slope = (metric([name], 0.002) - metric([name], -0.002)) / 0.004
        assert estimate[name] == pytest.approx(slope, abs=0.03 * max(map(abs, estimate.values())))
    estimate.save(tmp_path / "a.svg")
    assert "logit difference" in (tmp_path / "a.svg").read_text()


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (lambda own: own.activations(CLEAN, "decoder:0.mpl"), r"\.mixer, \.mlp and \.residual"),
        (lambda own: own.attribution(CLEAN, "ab", "a", "b"), "positions do not match"),
        (lambda own: own.attribution(CLEAN, CORRUPT, "ab", "b"), "one token"),
        (lambda own: own.intervene(patch={"decoder:0.mlp": np.ones((2, 3))}), r"\(positions, 8\)"),
        (lambda own: own.logits(CLEAN * 3), "raise --config.data.window"),
    ],
)
def test_mistakes(call, advice):
    with pytest.raises(attnlab.UserError, match=advice):
        call(_hybrid())
