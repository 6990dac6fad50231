"""What can be counted of speed. experiments/speed/ measures the rest."""

import contextlib
import functools
import random
import threading

import jax
import numpy as np
import optax
import pytest

import attnlab
from attnlab.attention import initialisers
from attnlab.batch import Batch, fill_rows
from attnlab.config.layers import override
from attnlab.inference import compiled, next_words
from attnlab.models import transformer
from attnlab.models.build import build_graph
from attnlab.runs.config import resolve
from attnlab.runs.workdir import Workdir
from attnlab.runtime.compilation_cache import reusing, use_compilation_cache
from attnlab.runtime.devices import make_mesh
from attnlab.training import loop, run
from attnlab.training.configuring import configure
from attnlab.training.setup import build_optimizer
from attnlab.training.state import new_state
from attnlab.training.step import configured_step
from tests.support import (
    LSTM,
    TRANSFORMER,
    TRANSFORMER_TEXT,
    batch_of,
    config_of,
    finish,
    start,
    tiny_config,
    tiny_flags,
    write_reversals,
)


def _lines(count, longest=12):
    draw = random.Random(0)
    return [" ".join(draw.choices("abcdefgh", k=draw.randint(1, longest))) for _ in range(count)]


@contextlib.contextmanager
def _compilations():
    """The names of the programs that are compiled, or taken from the persistent cache."""
    names = []

    def listen(event, seconds, fun_name="", **facts):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


@pytest.mark.parametrize(
    ("workdir", "options"),
    [
        (TRANSFORMER, {"beam_size": 1}),
        (TRANSFORMER, {"beam_size": 3, "n_best": 3, "no_repeat_ngram": 2}),
        (LSTM, {"temperature": 2, "n_best": 2}),
    ],
)
def test_refilling_rows_changes_no_result(workdir, options, monkeypatch):
    monkeypatch.setattr("attnlab.runtime.devices._LITTLE_WORK", 0)  # so that inputs are narrowed
    lines = _lines(64)
    few, many = (attnlab.load(workdir, batch_size=n).search(lines, **options) for n in (4, 64))
    for got, wanted in zip(few, many, strict=True):
        assert [one.tokens for one in got] == [one.tokens for one in wanted]
        assert [one.score for one in got] == pytest.approx([one.score for one in wanted], abs=1e-4)


def test_two_beam_searches_side_by_side_change_no_result(monkeypatch):
    monkeypatch.setattr(compiled, "make_mesh", lambda: make_mesh(jax.devices()[:1]))
    model, lines, threads = attnlab.load(TRANSFORMER, batch_size=4), _lines(40), set()
    wanted, call = model.search(lines, beam_size=2), compiled.Compiled.__call__
    compiled.compile_function.cache_clear()  # so that the threads trace too
    model = attnlab.load(TRANSFORMER, batch_size=4)
    monkeypatch.setattr("attnlab.inference.continuous_batching._LARGE_MODEL", 0)
    monkeypatch.setattr(
        compiled.Compiled,
        "__call__",
        lambda *a, **k: threads.add(threading.get_ident()) or call(*a, **k),
    )
    for (got,), (alone,) in zip(model.search(lines, beam_size=2), wanted, strict=True):
        assert (got.tokens, got.score) == (alone.tokens, pytest.approx(alone.score, abs=1e-4))
    assert len(threads) == 2


def test_search_keeps_its_rows_busy_and_compiles_a_fixed_number_of_programs(monkeypatch):
    model, steps, advance = attnlab.load(TRANSFORMER, batch_size=32), [], compiled.loop.advance

    def counted(step, searches, *more):
        after = advance(step, searches, *more)
        taken = (after.time - searches.time).max() * len(after.time)
        jax.debug.callback(steps.append, taken)
        return after

    monkeypatch.setattr(compiled.loop, "advance", counted)
    with _compilations() as names:
        found = model.search(_lines(1000), beam_size=1)
        model.search(_lines(500), beam_size=1)
    assert sum("search_rows" in name for name in names) == 1
    assert len(names) <= 6
    jax.effects_barrier()
    useful = [len(n_best[0].tokens) for n_best in found]
    assert sum(useful) + sum(useful[:500]) > 0.85 * sum(steps)


def test_the_step_is_compiled_once_and_never_waited_for(cli, tmp_path, monkeypatch):
    """Between log rows the host reads only the numbers of steps that lie two behind."""
    taken, lags, make_step = [], [], loop.configured_step

    class Watched:
        def __init__(self, array):
            self.array, self.step = array, len(taken)

        def __array__(self, *arguments, **options):
            lags.append((len(taken), len(taken) - self.step))
            return np.asarray(self.array)

    def watched(*arguments):
        def step(state, batch, real=make_step(*arguments)):  # noqa: B008
            state, metrics = real(state, batch)
            taken.append(1)
            return state, jax.tree.map(Watched, metrics)

        return step

    def fetch(tree, real=loop.fetch):
        assert len(taken) == 30
        return real(tree)

    monkeypatch.setattr(loop, "configured_step", watched)
    monkeypatch.setattr(loop, "fetch", fetch)
    rare = {f"train__{name}": 30 for name in ("steps", "log_every", "eval_every")}
    flags = tiny_flags(write_reversals(tmp_path / "pairs.tsv"), tmp_path / "run", **rare)
    with _compilations() as names:
        assert cli(*flags).status == 0
    assert names.count("jit(sum_gradients)") == names.count("jit(update)") == 1
    assert {lag for step, lag in lags if 1 < step < 30} == {2}


def test_layers_that_are_alike_are_traced_once(monkeypatch):
    calls, call = [], transformer.Layer.__call__
    monkeypatch.setattr(
        transformer.Layer, "__call__", lambda *a, **k: calls.append(1) or call(*a, **k)
    )
    settings = {"model.encoder.layers": 5, "model.decoder.layers": 6}
    settings["model.decoder.mixers"] = "attention,window"
    graph = build_graph(resolve(override(attnlab.base_config(), settings)), None, 10)
    batch = Batch.of(*[fill_rows([], 1, 4)] * 2)
    jax.eval_shape(lambda params: graph.bind(params)(batch), graph.shapes)
    assert len(calls) == 3


def test_the_update_is_compiled_once_for_all_length_buckets(cli, tmp_path):
    pairs = write_reversals(tmp_path / "pairs.tsv")
    kinds = {"model__encoder__kind": "gru", "model__decoder__kind": "gru"}
    flags = tiny_flags(pairs, tmp_path / "run", **kinds, train__buckets=2, train__batch_tokens=32)
    with _compilations() as names:
        assert cli(*flags).status == 0
    assert (names.count("jit(sum_gradients)"), names.count("jit(update)")) == (2, 1)


def test_a_run_reuses_programs_only_where_its_settings_allow():
    changes = [
        {},
        {"seed": 1, "train__learning_rate": 0.1},
        {"train__label_smoothing": 0.3},
        {"train__microbatches": 2},
        {"train__dtype": "bfloat16"},
        {"train__freeze": "*.kernel"},
        {"train__weight_decay": 5.0},
        {"model__dropout": 0.5},
    ]
    small = {"model__encoder__kind": "none", "model__decoder__layers": 1, "model__features": 8}
    batch, mesh = batch_of([([3, 4, 1], [5, 1])] * 4, width=4), make_mesh()

    def stepped(change):
        config = config_of(**small, train__warmup_steps=0, **change)
        optimizer = build_optimizer(config, graph := build_graph(config, None, 9))
        step = configured_step(config.train, config.seed, graph, optimizer, mesh)
        state, metrics = step(new_state(graph.initialise(0), optimizer, mesh, False), batch)
        return float(metrics.gradient_norm), float(optax.tree.norm(state.params))

    alone = list(map(stepped, changes))
    assert len(set(alone)) == len(changes)
    with reusing("one code"), _compilations() as names:
        assert list(map(stepped, changes)) == alone
    assert names.count("jit(sum_gradients)") == len(changes) - 2


def test_an_optimizer_that_is_given_the_rate_is_not_reused_at_another(own_registries):
    @attnlab.register_optimizer("twice")
    class Twice(attnlab.Optimizer):
        def __init__(self, *, learning_rate):
            self.rate = learning_rate

        def __call__(self, schedule, matrices):
            return optax.sgd(2 * self.rate)

    with reusing("one code"):
        for rate in (0.1, 0.3):
            own = {"train__optimizer": "twice", "train__learning_rate": rate, "train__clip_norm": 0}
            config = configure(tiny_config("a.tsv", **own))
            optimizer, ones = build_optimizer(config, build_graph(config, None, 9)), {"x": 1.0}
            assert optimizer.update(ones, optimizer.init(ones), ones)[0]["x"] == -2 * rate


@pytest.mark.parametrize("shape", [(3, 5), (100, 200), (600, 500)])
def test_first_weights_are_those_of_jax(shape):
    key = jax.random.key(7)
    for own, wanted in [
        (initialisers.lecun_normal, jax.nn.initializers.lecun_normal()),
        (functools.partial(initialisers.normal, stddev=0.3), jax.nn.initializers.normal(0.3)),
    ]:
        np.testing.assert_allclose(own(key, shape), wanted(key, shape), rtol=1e-6)
        np.testing.assert_allclose(
            jax.jit(own, static_argnums=1)(key, shape), own(key, shape), 1e-5
        )


def test_the_search_for_words_stops_when_no_other_could_count(monkeypatch):
    model, found, call = attnlab.load(TRANSFORMER_TEXT), [], compiled.Compiled.__call__
    monkeypatch.setattr(
        compiled.Compiled, "__call__", lambda *a, **k: calls.append(1) or call(*a, **k)
    )
    for negligible in (next_words._NEGLIGIBLE, 0):
        monkeypatch.setattr(next_words, "_NEGLIGIBLE", negligible)
        calls = []
        found.append((dict(model.next_words("The dog barks. The", 4)), len(calls)))
    (early, few), (whole, many) = found
    assert early == pytest.approx(whole, rel=1e-4)
    assert few < many


def test_a_brief_run_is_not_optimised_and_gives_the_same(cli, tmp_path, optimised, monkeypatch):
    pairs = write_reversals(tmp_path / "pairs.tsv")
    assert "without optimisation" in cli(*tiny_flags(pairs, tmp_path / "brief")).err
    monkeypatch.setattr("attnlab.training.step._FEW_STEPS", 5)
    assert "without optimisation" not in cli(*tiny_flags(pairs, tmp_path / "usual")).err
    brief, usual = (Workdir(tmp_path / name).read_results() for name in ("brief", "usual"))
    assert brief["loss"] == pytest.approx(usual["loss"], rel=1e-4)


@pytest.mark.parametrize("rows", [1, 16, 70])
def test_transposed_kernels_change_no_logit_and_can_still_be_read(rows):
    model = attnlab.load(TRANSFORMER)
    (graph,), (held,) = model.compiled.graphs, model.compiled.params
    assert "decoder.stack.layers.0.feed_forward.expand.kernel.T" in held
    batch = Batch.of(*[fill_rows([[[4 + n % 5]] for n in range(rows)], rows, 1)] * 2)
    logits = jax.jit(lambda params: graph.bind(params)(batch))
    np.testing.assert_allclose(logits(held), logits(model.params), atol=1e-4)
    layer = graph.bind(held).decoder.stack.layers[0].feed_forward.expand
    wanted = model.params["decoder.stack.layers.0.feed_forward.expand.kernel"]
    np.testing.assert_array_equal(layer.kernel[...], wanted)


def test_training_leaves_the_programs_for_one_line_in_the_cache(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(run, "_LONG_RUN", 0)
    assert cli(*tiny_flags(write_reversals(tmp_path / "pairs.tsv"), tmp_path / "run")).status == 0
    with _compilations() as names:
        assert cli("translate", f"--workdir={tmp_path / 'run'}", stdin="a b c\n").status == 0
    assert not any("_rows" in name for name in names)


def test_profiles(cli, tmp_path):
    flags = tiny_flags(write_reversals(tmp_path / "pairs.tsv"), tmp_path / "run")
    for command, program in [
        (flags, b"sum_gradients"),
        (["translate", f"--workdir={TRANSFORMER}"], b"search_rows"),
    ]:
        folder = tmp_path / program.decode()
        assert cli(*command, f"--profile={folder}", stdin="a b\n").status == 0
        (trace,) = folder.rglob("*.xplane.pb")
        assert program in trace.read_bytes()


def test_a_repeated_command_finds_its_programs_in_the_cache(tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    settings, stored = {"XDG_CACHE_HOME": str(tmp_path)}, []
    for _ in range(2):
        process = start("translate", f"--workdir={LSTM}", "--beam_size=1", environment=settings)
        assert finish(process, "a b c\n") == ("c b a\n", "")
        stored.append({path: path.stat().st_mtime_ns for path in tmp_path.rglob("*-cache")})
    assert any("search_rows" in path.name for path in stored[0])
    assert stored[0] == stored[1]


def test_no_cache_where_it_cannot_be_written(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setattr("os.environ", environment := {"XDG_CACHE_HOME": str(tmp_path / "file")})
    use_compilation_cache()
    assert list(environment) == ["XDG_CACHE_HOME"]
