import pytest

import attnlab
from attnlab.attention.normalisers import NORMALISERS
from attnlab.attention.scores import SCORES
from attnlab.conformance.suite import cases_of_model
from attnlab.runs.metrics_log import read_metrics
from attnlab.runs.plugins import run_plugin
from attnlab.runs.workdir import Workdir
from attnlab.training.configuring import configure
from tests.support import ROOT, TRANSFORMER, tiny_config, tiny_flags

PLUGIN = """
import jax
import jax.numpy as jnp
from flax import nnx

from attnlab import attention, models


@attention.register_score("covering")
class Covering(attention.StatefulScore):
    def __init__(self, query_features, key_features, *, penalty=1.0, rngs):
        self.penalty = nnx.Param(jnp.float32(penalty))

    def start(self, keys):
        return jnp.zeros((len(keys), 1, keys.shape[1]), keys.dtype)

    def step(self, queries, keys, state):
        return queries @ keys.swapaxes(-1, -2) - self.penalty[...] * state

    def update(self, state, weights):
        return state + weights


@attention.register_normaliser("cool")
class Cool(attention.Normaliser):
    def __call__(self, scores, mask, distance):
        return jax.nn.softmax(scores / 2)


@models.register_encoder("bag")
class Bag(models.Encoder):
    def __init__(self, input_features, attention, *, features, rngs):
        self.features = features
        self.layer = nnx.Linear(input_features, features, rngs=rngs)

    def __call__(self, inputs, dropout_key=None):
        states = self.layer(inputs.vectors) * (inputs.segments != 0)[..., None]
        return models.Memory(states, inputs.segments, inputs.positions, states.sum(axis=1))


@models.register_decoder("mine")
class Mine(models.recurrent.GRUDecoder):
    pass
"""
CHOICES = {
    "model__attention__score": "covering",
    "model__covering__penalty": 0.5,
    "model__attention__normaliser": "cool",
    "model__encoder__kind": "bag",
    "model__decoder__kind": "mine",
}


@pytest.fixture
def plugin(tmp_path, own_registries):
    (path := tmp_path / "mine.py").write_text(PLUGIN)
    return path


def test_convs2s_takes_a_stateful_score(plugin):
    run_plugin(plugin)
    settings = {"model.attention.score": "covering", "model.encoder.kind": "convs2s"}
    cases = cases_of_model(settings | {"model.decoder.kind": "convs2s"})
    chosen = [case for case in cases if str(case).endswith(("full_pass", "causal"))]
    assert {case.run() for case in chosen} == {"passed"}


@pytest.mark.slow
def test_a_workdir_with_plugins_loads_only_on_trust(cli, corpus, tmp_path, plugin, own_registries):
    workdir = tmp_path / "run"
    flags = [
        x for x in tiny_flags(corpus, workdir, plugins=plugin, **CHOICES) if ".layers" not in x
    ]
    assert cli(*flags).status == 0
    plugin.write_text(PLUGIN.replace("scores / 2", "scores / 3"))
    assert "plugins has changed" in cli(*flags).refusal

    plugin.unlink()
    own_registries()
    assert "--trust_code" in cli("translate", f"--workdir={workdir}").refusal
    assert "covering" not in SCORES.names()
    trusted = cli(
        "translate", f"--workdir={workdir}", "--trust_code", "--beam_size=2", stdin="a b\n"
    )
    assert len(trusted.lines) == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model__attention__penalty": 2}, "Did you mean model.covering.penalty"),
        ({"model__decoder__kind": "transformer"}, "carries state"),
    ],
)
def test_a_plugins_settings_and_needs_are_checked(cli, corpus, tmp_path, plugin, change, message):
    flags = tiny_flags(corpus, tmp_path / "run", plugins=plugin, **CHOICES | change)
    assert message in cli(*flags).refusal


TWINS = """
from attnlab import attention

built = {}


@attention.register_score("first")
class First(attention.ScaledDotScore):
    def __init__(self, query_features, key_features, *, heads, dropout=0.25, heat=1.0, rngs):
        built["first"] = heads, dropout, heat


@attention.register_normaliser("second")
class Second(attention.Softmax):
    def __init__(self, *, heat=2.0, rngs):
        built["second"] = heat


@attention.register_normaliser("unused")
class Unused(Second):
    pass
"""


@pytest.mark.parametrize(
    ("given", "first", "second"),
    [
        ({}, (4, 0.25, 1), 2),
        ({"model.attention.dropout": 0.1, "model.attention.heads": 8}, (8, 0.25, 1), 2),
        ({"model.first.heat": 5, "model.first.dropout": 0.5}, (4, 0.5, 5), 2),
        ({"model.second.heat": 3}, (4, 0.25, 1), 3),
    ],
)
def test_each_plugin_has_its_own_settings(own_registries, given, first, second):
    exec(TWINS, names := {"__name__": "twins"})
    chosen = {"model.attention.score": "first", "model.attention.normaliser": "second"}
    configure(attnlab.load_config("default", chosen | given))
    assert names["built"] == {"first": first, "second": second}
    with pytest.raises(attnlab.UserError, match=r"no effect.*normaliser=unused"):
        configure(attnlab.load_config("default", chosen | {"model.unused.heat": 3}))


@pytest.mark.parametrize("decay", [0, 0.01, 0.1])
def test_an_optimizers_setting_has_one_key(own_registries, decay):
    @attnlab.register_optimizer("own")
    class Own(attnlab.Optimizer):
        def __init__(self, *, weight_decay=0.5):
            seen.append(weight_decay)

    seen, chosen = [], {"train.optimizer": "own"}
    configure(attnlab.load_config("transformer", chosen), needs_corpus=False)
    configure(attnlab.load_config("default", chosen | {"train.own.weight_decay": decay}))
    assert seen == [0.5, decay]
    with pytest.raises(attnlab.UserError, match=r"Set train\.own\.weight_decay instead"):
        configure(attnlab.load_config("default", chosen | {"train.weight_decay": decay}))


def test_rotary_positions_with_the_mlp_score_draw_a_warning(caplog):
    rotary = {"model.transformer.positions": "rotary", "model.attention.self_score": "mlp"}
    configure(attnlab.load_config("default", rotary))
    assert "not on their distance alone" in caplog.text


FAULTY = """from attnlab.attention import Softmax, register_normaliser
@register_normaliser("faulty")
class Faulty(Softmax):
    def {}(self, *arguments, **options):
        {}
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "statement", "cause"),
    [
        ("__init__", "raise ValueError('too hot')", "too hot"),
        ("__call__", "arguments[0].reshape(7, 11)", "TypeError: cannot reshape"),
        ("__call__", "open('absent.npy')", "FileNotFoundError"),
    ],
)
def test_an_error_in_a_plugin_keeps_its_place(
    cli, corpus, tmp_path, plugin, method, statement, cause
):
    plugin.write_text(FAULTY.format(method, statement))
    flags = tiny_flags(
        corpus, tmp_path / "run", plugins=plugin, model__attention__normaliser="faulty"
    )
    assert f"mine.py, line 5: {cause}" in cli(*flags).refusal
    assert statement in cli(*flags, "--debug").err.partition("Traceback")[2]


OTHER_SEAMS = """
import optax
import attnlab
from attnlab.attention import Mixed, Mixer, register_mixer


@register_mixer("idle")
class Idle(Mixer):
    def initial_state(self, batch, capacity, dtype):
        return {}

    def mix(self, x, segments, positions, state, context):
        return Mixed(x, state, losses={"rent": 0.25})


@attnlab.register_task("double")
class Double(attnlab.Task):
    examples = 300

    def example(self, random, size):
        symbols = " ".join(random.choice(list("abcdef"), size))
        return symbols, f"{symbols} {symbols}"


@attnlab.register_metric("brevity")
class Brevity(attnlab.Metric):
    def count(self, item):
        return len(item.output.split()), len(item.references[0].split())


@attnlab.register_optimizer("sign")
class Sign(attnlab.Optimizer):
    def __init__(self, *, gain=1.0):
        self.gain = gain

    def __call__(self, learning_rate, matrices):
        return optax.sign_sgd(lambda step: self.gain * learning_rate(step))
"""


def test_a_mixer_a_task_a_metric_and_an_optimizer_of_ones_own(
    cli, tmp_path, plugin, own_registries
):
    plugin.write_text(OTHER_SEAMS)
    own = {"train__metric": "brevity", "train__optimizer": "sign", "train__sign__gain": 0}
    own |= {"model__decoder__mixers": "idle,attention", "model__decoder__layers": 3}
    outcome = cli(*tiny_flags("double/4-6:train", tmp_path / "run", plugins=plugin, **own))
    assert outcome.lines[-1].startswith("brevity")
    assert "warning" not in outcome.err  # of the weight decay that the preset left
    rows = read_metrics(Workdir(tmp_path / "run"))
    assert {round(row["rent_loss"], 5) for row in rows if row["split"] == "train"} == {0.5}
    assert len({(row["loss"], row["brevity"]) for row in rows if row["split"] == "dev"}) == 1

    own_registries()
    weights = attnlab.load(tmp_path / "run", trust_code=True).attention("a b", "a").weights
    assert weights["decoder"].any(axis=(1, 2, 3)).tolist() == [False, True, False]


@pytest.mark.slow
def test_a_changed_copy_from_the_gallery_serves_only_those_who_name_it(tmp_path, own_registries):
    original = (ROOT / "attnlab/mechanisms/sigmoid.py").read_text()
    (copy := tmp_path / "copy.py").write_text(original.replace("return jax", "return 5 * jax"))
    attnlab.load(TRANSFORMER, overrides={"model.attention.normaliser": "sigmoid"}).save(
        run := tmp_path / "run"
    )

    def score(**overrides):
        return attnlab.load(run, overrides=overrides).score("a b c", "c b a").log_prob

    plain, changed, plain_again = score(), score(plugins=copy), score()
    assert plain == plain_again != pytest.approx(changed, rel=0.01)
    configure(tiny_config("a.tsv", plugins=[str(copy)]))
    configure(tiny_config("a.tsv"))
    assert NORMALISERS["sigmoid"] is NORMALISERS.built_in()["sigmoid"]
