import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from attnlab.attention import Mixed, MixerContext, Score, register_mixer, register_score
from attnlab.attention.mixers import SelfAttention
from attnlab.models.build import build_graph
from attnlab.runtime.devices import make_mesh, place
from attnlab.training import loss
from attnlab.training.optimizer import make_schedule
from attnlab.training.programs import Programs
from attnlab.training.step import TrainState, make_train_step
from tests.support import batch_of, config_of

PAIRS = [([3, 4, 1], [1]), ([5, 1], [3, 4, 5, 6, 7, 8, 3, 4, 1])]  # 1 and 9 target tokens
SMALL = {"model__features": 8, "model__encoder__layers": 1, "model__decoder__layers": 1}


@pytest.fixture(scope="module")
def graph():
    return build_graph(config_of(**SMALL, model__dropout=0), None, 9)


def _gradient(graph, devices, batch, **options):
    """Plain gradient descent at rate 1 shows the gradient, whose scale Adam would hide."""
    mesh, optimizer, before = (
        make_mesh(jax.devices()[:devices]),
        optax.sgd(1.0),
        graph.initialise(0),
    )
    first = jax.tree.map(np.array, before)
    state = place(TrainState(jnp.int32(0), before, optimizer.init(before)), mesh)
    after, metrics = make_train_step(graph, optimizer, mesh, **options)(state, batch)
    assert all(array.is_deleted() for array in state.params.values())  # donated
    assert metrics.tokens == 10
    return {name: first[name] - after.params[name] for name in first}


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    ("devices", "rows", "options"),
    [
        (1, 2, {}),
        (2, 2, {}),
        (2, 2, {"parallelism": "pmap"}),
        (1, 2, {"microbatches": 2}),
        (2, 4, {"microbatches": 2, "parallelism": "pmap"}),  # one device has only empty rows
    ],
)
def test_any_split_gives_the_gradient_of_all_ten_tokens(graph, devices, rows, options):
    batch = batch_of(PAIRS)

    def mean_loss(params):
        losses = optax.softmax_cross_entropy_with_integer_labels(
            graph.bind(params)(batch), batch.target.tokens
        )
        return losses.mean(where=batch.target.segments != 0)

    wanted = jax.jit(jax.grad(mean_loss))(graph.initialise(0))
    for name, got in _gradient(graph, devices, batch_of(PAIRS, rows), **options).items():
        np.testing.assert_allclose(got, wanted[name], atol=1e-5, err_msg=name)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["transformer", "lstm"])
def test_bfloat16_keeps_float32_parameters_and_nearly_the_gradient(kind):
    config = config_of(
        **SMALL, model__dropout=0, model__encoder__kind=kind, model__decoder__kind=kind
    )
    graph = build_graph(config, None, 9)
    exact, rough = (
        np.concatenate(
            [np.ravel(x) for x in _gradient(graph, 1, batch_of(PAIRS), dtype=d).values()]
        )
        for d in ("float32", "bfloat16")
    )
    assert rough.dtype == np.float32
    assert 0 < np.linalg.norm(rough - exact) < 0.15 * np.linalg.norm(exact)


@pytest.mark.parametrize("chunk", [5, 24])  # 5 does not divide the 24 positions
def test_the_loss_and_its_gradient_equal_optax(chunk, monkeypatch):
    monkeypatch.setattr(loss, "_CPU_CHUNK", 1)
    monkeypatch.setattr(loss, "_FEWEST_TOKENS", chunk)
    config = config_of(**SMALL, model__embedding_features=6, model__tie_output=False)
    graph, batch = build_graph(config, None, 9), batch_of(PAIRS)
    params = graph.initialise(0) | {"output_bias": jnp.linspace(-1, 2, 9)}

    def plain(params):
        labels = optax.smooth_labels(jax.nn.one_hot(batch.target.tokens, 9), 0.2)
        losses = optax.softmax_cross_entropy(graph.bind(params)(batch), labels)
        return 3 * losses.sum(where=batch.target.segments != 0)

    def chunked(params):
        return 3 * loss.summed_loss(graph.bind(params), batch, 0.2)[0]

    got, wanted = (jax.jit(jax.value_and_grad(one))(params) for one in (chunked, plain))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4), got, wanted)


@pytest.mark.parametrize(
    ("schedule", "at_400"),
    [("linear", 601 / 900), ("cosine", 0.7515), ("inverse_sqrt", 0.5), ("constant", 1), ("wsd", 1)],
)
def test_schedules(schedule, at_400):
    train = config_of(train__schedule=schedule, train__steps=1000, train__learning_rate=1).train
    rates = [float(make_schedule(train)(update - 1)) for update in (1, 50, 100, 400)]
    assert rates == pytest.approx([0.01, 0.5, 1, at_400], abs=1e-3)


def test_wsd_falls_over_the_last_fifth():
    train = config_of(train__schedule="wsd", train__steps=1000, train__learning_rate=1).train
    rates = [float(make_schedule(train)(step)) for step in (800, 900, 999)]
    assert rates == pytest.approx([1, 0.5, 0.005])


@pytest.mark.parametrize("warmup", [0, 10, 80, 90, 97])
@pytest.mark.parametrize("schedule", ["linear", "cosine", "inverse_sqrt", "constant", "wsd"])
def test_no_schedule_jumps_after_the_warm_up(schedule, warmup):
    values = {"train__schedule": schedule, "train__warmup_steps": warmup, "train__steps": 100}
    rate = make_schedule(config_of(train__learning_rate=1, **values).train)
    rates = np.broadcast_to(rate(np.arange(100)), 100)[max(warmup - 1, 0) :]
    assert rates[0] == pytest.approx(1) and rates[-1] > 0
    if schedule != "inverse_sqrt" or warmup:  # which falls fast from a first step at the peak
        steepest = np.pi / 2 / min(100 - warmup, 20)  # a cosine's, over the shortest fall
        assert np.abs(np.diff(rates)).max() <= steepest


class Regularised(SelfAttention):
    def mix(self, x, segments, positions, state, context):
        mixed = super().mix(x, segments, positions, state, context)
        losses = {"size": (mixed.output**2).sum(axis=-1), "norm": (self.key.kernel[...] ** 2).sum()}
        return Mixed(mixed.output, mixed.state, losses=losses)


@pytest.mark.slow
def test_loss_terms_and_token_weights_give_one_gradient_on_any_split(own_registries):
    register_mixer("regularised")(Regularised)
    config = config_of(
        **SMALL, model__dropout=0, model__encoder__mixers="regularised", model__remat=True
    )
    graph, batch = build_graph(config, None, 9), batch_of(PAIRS, 4)
    batch.weights[1, :4] *= np.float32([0, 0, 2, 2])

    def whole_loss(params):
        model, real = graph.bind(params), batch.source.segments != 0
        losses = optax.softmax_cross_entropy_with_integer_labels(model(batch), batch.target.tokens)
        stack = model.encoder.stack
        vectors, segments, positions = model._embed_source(batch.source)
        x = stack.layers[0].self_residual.norm(stack.positions(vectors, positions))
        terms = (
            stack.layers[0].self_attention.mix(x, segments, positions, None, MixerContext()).losses
        )
        return (losses * batch.weights).sum() / 10 + terms["size"].mean(where=real) + terms["norm"]

    wanted = jax.jit(jax.grad(whole_loss))(graph.initialise(0))
    for name, got in _gradient(graph, 2, batch, microbatches=2).items():
        np.testing.assert_allclose(got, wanted[name], atol=2e-5, err_msg=name)


def test_weight_decay_spares_biases_and_gains_that_are_stacked_per_head(own_registries):
    @register_score("gained")
    class Gained(Score):
        def __init__(self, query_features, key_features, *, rngs):
            self.layer = nnx.Linear(key_features, query_features, rngs=rngs)
            self.temperatures = nnx.Param(jnp.ones(query_features))

    config = config_of(
        **SMALL, model__attention__score="gained", model__attention__self_score="mlp"
    )
    graph = build_graph(config, None, 9)
    ones = {name: jnp.ones(x.shape) for name, x in graph.shapes.items()}
    optimizer = Programs(config, (None, 9)).optimizer
    update = jax.jit(lambda p: optimizer.update(optax.tree.zeros_like(p), optimizer.init(p), p))
    decayed = {name for name, change in update(ones)[0].items() if np.any(change)}
    assert decayed == {name for name in ones if name.endswith(("kernel", "table"))}
