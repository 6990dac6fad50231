"""`attnlab convert`, on a tiny Llama with grouped-query attention."""

import json
import math
import shutil

import jax
import numpy as np
import pytest
from scipy import special

import attnlab
from attnlab.batch import fill_rows
from attnlab.conversion import controls, report
from attnlab.conversion.convert import Conversion
from attnlab.conversion.layers import layer_fits
from attnlab.conversion.plan import Plan
from attnlab.inference.requests import Request
from attnlab.model import Model
from attnlab.runs.workdir import Workdir
from attnlab.training.parent import inherited_params
from attnlab.training.setup import set_up
from tests.support import IMPORTED, LSTM_TEXT, TRANSFORMER, assert_identical, story

LLAMA = IMPORTED / "imported_llama"
TEXT = "The cat purrs. The dog barks."
PLUGINS = """
import jax
import jax.numpy as jnp
from flax import nnx

from attnlab.attention import LinearAttention, Mixed, Mixer, SelfAttention, register_mixer


@register_mixer("scaled")
class Scaled(SelfAttention):
    def __init__(self, features, spec, *, rngs):
        super().__init__(features, spec, rngs=rngs)
        self.factor = nnx.Param(jnp.full((), 0.5))

    def queries(self, x, call):
        return self.factor[...] * super().queries(x, call)


@register_mixer("gated")
class Gated(LinearAttention):
    def __init__(self, features, spec, *, rngs):
        super().__init__(features, spec, rngs=rngs)
        self.beta = nnx.Linear(features, spec.heads, rngs=rngs)

    def writes(self, x, call):
        beta = jax.nn.sigmoid(self.split_heads(self.beta(x)))
        return super().writes(x, call).with_delta_rule(beta)


@register_mixer("alone")
class Alone(Mixer):
    def __init__(self, features, spec, *, rngs):
        self.a, self.b = (nnx.Linear(features, features, rngs=rngs) for _ in range(2))

    def initial_state(self, batch, capacity, dtype):
        return jnp.zeros((batch, 1))

    def mix(self, x, segments, positions, state, context):
        return Mixed(self.b(jnp.tanh(self.a(x))), state)
"""


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    (folder / "book.txt").write_text("\n".join(story(60)))
    (folder / "short.txt").write_text("The cat purrs. " * 4)
    (folder / "mine.py").write_text(PLUGINS)
    return folder


def _flags(files, output, **flags):
    usual = {"workdir": LLAMA, "mixer": "gated_delta", "text": files / "book.txt", "tokens": 400}
    flags = usual | {"output": output, "config.data.window": 32} | flags
    return ["convert", *(f"--{name}={value}" for name, value in flags.items())]


def _plan(files, mixer="gated_delta"):
    plugins, text = [str(files / "mine.py")], str(files / "book.txt")
    return Plan.checked(Workdir(LLAMA), mixer, plugins, text, 1, ["half"], {}, False)


def _log_probs(model):
    return special.log_softmax(model.logits(TEXT), axis=-1)


@pytest.mark.slow
def test_a_conversion_is_an_ordinary_workdir_with_an_honest_table(cli, files, tmp_path):
    parent = shutil.copytree(LLAMA, tmp_path / "parent")
    flags = _flags(files, output := tmp_path / "out", workdir=parent)
    first = cli(*flags, "--json")
    results = json.loads(*first.lines)
    assert "The whole conversion needs about" in first.err
    (layer,) = results["layers"]
    assert layer == min(results["fits"], key=lambda fit: fit["kl"])["layer"]
    assert results["parent"]["kl"] == 0 < results["converted"]["kl"] < results["removed"]["kl"]
    sizes = [results[name]["state_bytes"] for name in ("removed", "converted", "window", "parent")]
    assert sizes[0] < min(sizes[1:])
    assert results["training_tokens"] >= 400

    again = cli(*flags)
    assert "Step" not in again.err
    assert again.lines[2].split()[3] == f"{results['converted']['perplexity']:,.2f}"
    assert "differs in --layers" in cli(*flags, "--layers=all").refusal
    assert [x.parent for x in output.rglob("checkpoints")] == [output]
    assert "mixers removed" in (output / "report.html").read_text()

    shutil.rmtree(parent)
    model, parents = attnlab.load(output), attnlab.load(LLAMA, overrides={"data.window": 32})
    assert model.evaluate()["perplexity"] == pytest.approx(results["converted"]["perplexity"])
    assert model.generate("The cat", max_length=3).startswith("The cat")
    kept = [name for name in parents.params if f".{layer}.self_attention." not in name]
    assert_identical(*({name: x.params[name] for name in kept} for x in (model, parents)))
    (test := tmp_path / "test.txt").write_text(Workdir(output).read_split("test")[0].target)
    removed = parents.intervene(without_heads=f"decoder:{layer}.mixer")
    for name, control in (("parent", parents), ("removed", removed)):
        wanted = control.evaluate(test)["perplexity"]
        assert results[name]["perplexity"] == pytest.approx(wanted, rel=1e-4)


@pytest.mark.slow
def test_an_interrupted_conversion_goes_on_to_the_same_model(cli, files, tmp_path, monkeypatch):
    def stop(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(Conversion, "_compare", stop)
    flags = {"layers": 1, "tokens": 200}
    assert cli(*_flags(files, tmp_path / "whole", **flags)).status
    limited = _flags(files, tmp_path / "parts", **flags, **{"config.train.max_minutes": 1e-9})
    assert "The same command goes on" in cli(*limited).refusal
    assert "Resuming from step" in cli(*limited[:-1], "--config.train.max_minutes=0").err
    assert_identical(*(attnlab.load(tmp_path / name).params for name in ("whole", "parts")))


@pytest.mark.slow
@pytest.mark.parametrize("mixer", ["scaled", "alone"])
def test_a_users_mixer_is_converted(cli, files, tmp_path, own_registries, mixer):
    flags = _flags(
        files, tmp_path, mixer=mixer, plugins=files / "mine.py", layers="all", tokens=100
    )
    results = json.loads(*cli(*flags, "--json").lines)
    model = attnlab.load(tmp_path, trust_code=True)
    assert model.config.model.decoder.mixers == f"{mixer},{mixer}"
    assert math.isfinite(results["converted"]["kl"])
    if mixer == "scaled":
        assert results["window_size"] is None
        assert model.params["decoder.stack.layers.0.self_attention.factor"] > 0.5


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize(
    ("mixer", "scaled"),
    [
        ("gated", "norm.scale"),
        ("mamba2", "norm_gain"),
        ("rwkv7", "output.kernel"),
        ("alone", "b.kernel"),
        ("scaled", None),
        ("window", None),
    ],
)
def test_a_swapped_in_mixer_starts_quietly(
    files, tmp_path, own_registries, monkeypatch, mixer, scaled
):
    with set_up(_plan(files, mixer).first_stage(), Workdir(tmp_path)) as run:
        quiet = inherited_params(run)
        monkeypatch.setattr("attnlab.training.quiet_start._QUIET", 1.0)
        loud = inherited_params(run)
    changed = {
        name.partition("self_attention.")[2] for name in loud if (loud[name] != quiet[name]).any()
    }
    assert changed == ({scaled} if scaled else set())
    x = np.random.default_rng(0).normal(size=(1, 5, run.config.model.features)).astype(np.float32)
    soft, full = (
        run.graph.bind(p).decoder.stack.layers[0].self_attention(x) for p in (quiet, loud)
    )
    np.testing.assert_allclose(soft, (0.05 if scaled else 1) * full, atol=1e-5)


@pytest.mark.slow
def test_a_layers_kl_is_that_of_the_model_with_only_that_layer_changed():
    parent = attnlab.load(LLAMA)

    def with_mixers(pattern):
        return attnlab.load(
            LLAMA, overrides={"model.decoder.mixers": pattern, "model.window.size": 2}
        )

    ids = parent._trained.kind.input_ids(TEXT)
    window = Request(None, ids[:1], [*ids[1:], 3])
    fits = layer_fits(with_mixers("window")._trained, parent._trained, [0, 1], [window])
    log_p = _log_probs(parent)
    for fit, pattern in zip(fits, ("window,attention", "attention,window"), strict=True):
        wanted = (np.exp(log_p) * (log_p - _log_probs(with_mixers(pattern)))).sum(axis=-1).mean()
        assert fit["kl"] == pytest.approx(wanted, rel=1e-3)
        scores = [x["induction"] for x in parent.heads() if f":{fit['layer']}." in x["head"]]
        assert fit["induction"] == max(scores)


@pytest.mark.slow
def test_the_window_sees_the_first_token_and_the_last_ones_in_the_given_state(
    files, own_registries
):
    parent, plan = attnlab.load(LLAMA)._trained, _plan(files)
    least = controls.with_windows(parent, plan, [1], 0)[0].graph.state_bytes(0, plan.window)
    trained, size = controls.with_windows(parent, plan, [1], least + 200)
    assert trained.graph.state_bytes(0, plan.window) >= least + 200
    assert 2 < size < 8
    model = Model(trained)
    weights = model.attention(TEXT).weights["decoder"]
    query, key = np.indices(weights.shape[-2:])
    assert ((weights[0, 0] > 0) == (key <= query)).all()
    assert ((weights[1, 0] > 0) == ((key <= query) & ((key == 0) | (query - key < size - 1)))).all()

    ids, module = np.array([trained.kind.input_ids(TEXT)]), model.module
    state = module.decoder.start(module.encode(None, 1), ids.shape[1])
    _, logits = jax.lax.scan(lambda state, x: module.step(state, x)[::-1], state, ids.T)
    columns = np.array(trained.vocabulary.target.internal_ids())
    np.testing.assert_allclose(logits[:, 0, columns], model.logits(TEXT), atol=1e-4)
    state = module.prefill(fill_rows([[ids[0, :-1]]], 1, ids.shape[1]), ids.shape[1] + 1)
    np.testing.assert_allclose(module.step(state, ids[:, -1])[0], logits[-1], atol=1e-4)


@pytest.mark.parametrize(
    ("converted", "words"),
    [
        ([0.1, 0.21, 0.32, 0.4], "It beats the untrained window"),
        ([0.3, 0.41, 0.52, 0.6], "It does not beat"),
        ([0.0, 0.49, 0.2, 0.69], "It does not beat"),  # the mean is lower, but not surely
        ([0.1], "too little held-out text"),
    ],
)
def test_only_a_sure_gain_beats_the_window(converted, words):
    window = [0.2, 0.3, 0.4, 0.5][: len(converted)]
    assert words in report._against_the_window(converted, window)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"layers": "0,2"}, "no attention layer '2'. --layers takes half, all, or some of 0,1"),
        ({"layers": "-1"}, "no attention layer '-1'"),
        ({"layers": ""}, "no attention layer ''"),
        ({"mixer": "gated_dleta"}, "Did you mean gated_delta"),
        ({"mixer": "sigmoid"}, "a pattern or a normaliser"),
        ({"mixer": "attention"}, "Name another mixer"),
        ({"workdir": LSTM_TEXT}, "no Transformer language model"),
        ({"workdir": TRANSFORMER}, "no Transformer language model"),
        ({"text": "{files}/short.txt"}, "too short"),
        ({"text": "{files}/missing.txt"}, "missing.txt"),
        ({"config.train.steps": 5}, "Use --tokens"),
    ],
)
def test_bad_input_is_refused_before_training(cli, files, tmp_path, flags, message):
    flags = {name: str(value).format(files=files) for name, value in flags.items()}
    assert message in cli(*_flags(files, tmp_path / "out", **flags)).refusal
    assert not list(tmp_path.rglob("checkpoints"))


def test_a_folder_that_holds_a_model_is_left_alone(cli, files, tmp_path):
    output = shutil.copytree(LLAMA, tmp_path / "out")
    assert "already holds a model. Choose another --output" in cli(*_flags(files, output)).refusal
    assert_identical(attnlab.load(output).params, attnlab.load(LLAMA).params)
    assert not (output / "conversion").exists()


def test_attention_with_other_settings_is_no_new_mixer(files, tmp_path):
    settings = {"train.init_from": str(LLAMA), "data.train": str(files / "book.txt")}
    config = attnlab.load_config(
        "language_model", settings | {"model.attention.key_value_heads": 1}
    )
    name = "decoder.stack.layers.0.self_attention.output.kernel"
    with set_up(config, Workdir(tmp_path)) as run:
        params, first = inherited_params(run), run.graph.initialise(0)
    np.testing.assert_array_equal(params[name], attnlab.load(LLAMA).params[name])
    name = name.replace("output", "value")
    np.testing.assert_array_equal(params[name], first[name])
