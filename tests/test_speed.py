"""Shortcuts for speed change no result, and nothing is compiled more often than it must be.

These tests count the events that JAX reports. experiments/speed/ measures time and memory.
"""

import contextlib
import random

import jax
import numpy as np
import optax
import pytest

import attnlab
from attnlab.batch import Batch, fill_rows
from attnlab.runtime.compilation_cache import use_compilation_cache
from attnlab.runtime.devices import make_mesh
from attnlab.training.configuring import configure
from attnlab.training.programs import SharedWork
from attnlab.training.state import new_state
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
    """Collects the names of the programs that are compiled, or taken from the persistent cache."""
    names = []

    def listen(event, seconds, fun_name="", **facts):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture
def as_if_large(monkeypatch):
    """A large model narrows its encoder's inputs, and on one device runs two searches at once."""
    monkeypatch.setattr("attnlab.inference.continuous_batching._LARGE_MODEL", 0)
    monkeypatch.setattr(
        "attnlab.inference.compiled.make_mesh", lambda: make_mesh(jax.devices()[:1])
    )


def _assert_same_n_bests(n_bests, wanted_n_bests):
    for got, wanted in zip(n_bests, wanted_n_bests, strict=True):
        assert [x.tokens for x in got] == [x.tokens for x in wanted]
        assert [x.score for x in got] == pytest.approx([x.score for x in wanted], abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("workdir", "options"),
    [
        (TRANSFORMER, {"beam_size": 1}),
        (TRANSFORMER, {"beam_size": 3, "n_best": 3, "no_repeat_ngram": 2}),
        (LSTM, {"temperature": 2, "n_best": 2}),
    ],
)
def test_refilling_rows_changes_no_result(workdir, options):
    few, many = (attnlab.load(workdir, batch_size=n).search(_lines(64), **options) for n in (4, 64))
    _assert_same_n_bests(few, many)


@pytest.mark.slow
def test_the_shortcuts_of_a_large_model_change_no_result(request):
    wanted = attnlab.load(TRANSFORMER).search(_lines(40), beam_size=2)
    request.getfixturevalue("as_if_large")
    model = attnlab.load(TRANSFORMER, batch_size=4)
    with _compilations() as names:
        _assert_same_n_bests(model.search(_lines(40), beam_size=2), wanted)
    assert names.count("jit(start_rows)") > 1  # one for each width of input


def test_more_lines_compile_no_more_programs():
    model = attnlab.load(TRANSFORMER, batch_size=32)
    with _compilations() as for_the_first:
        model.translate(_lines(1000), beam_size=1)
    with _compilations() as for_the_second:
        model.translate(_lines(500)[::-1], beam_size=1)
    assert 0 < len(for_the_first) <= 6 and not for_the_second


@pytest.mark.slow
def test_the_update_is_compiled_once_for_all_length_buckets(cli, tmp_path):
    pairs = write_reversals(tmp_path / "pairs.tsv")
    kinds = {"model__encoder__kind": "gru", "model__decoder__kind": "gru"}
    flags = tiny_flags(pairs, tmp_path / "run", **kinds, train__buckets=2, train__batch_tokens=32)
    with _compilations() as names:
        assert cli(*flags).status == 0
    assert (names.count("jit(sum_gradients)"), names.count("jit(update)")) == (2, 1)


@pytest.mark.slow
def test_runs_share_a_step_only_if_just_their_seeds_and_rates_differ():
    changes = [
        {},
        {"seed": 1, "train__learning_rate": 0.1},
        {"train__label_smoothing": 0.3},
        {"train__weight_decay": 5.0},
        {"model__dropout": 0.5},
    ]
    small = {"model__encoder__kind": "none", "model__decoder__layers": 1, "model__features": 8}
    batch = batch_of([([3, 4, 1], [5, 1])] * 4, width=4)

    def stepped(change, shared):
        config = config_of(**small, train__warmup_steps=0, **change)
        programs = shared.programs_for(config, (None, 9))
        state = new_state(programs.graph.initialise(0), programs.optimizer, programs.mesh, False)
        state, metrics = programs.train_step(config)(state, batch)
        return float(metrics.gradient_norm), float(optax.tree.norm(state.params))

    shared = SharedWork()
    with _compilations() as names:
        results = [stepped(change, shared) for change in changes]
    assert names.count("jit(sum_gradients)") == len(changes) - 1
    assert len(set(results)) == len(changes)
    assert results[1] == stepped(changes[1], SharedWork())


def test_an_optimizer_that_is_given_the_rate_is_not_shared_with_another(own_registries):
    @attnlab.register_optimizer("twice")
    class Twice(attnlab.Optimizer):
        def __init__(self, *, learning_rate):
            self.rate = learning_rate

        def __call__(self, schedule, matrices):
            return optax.sgd(2 * self.rate)

    shared, ones = SharedWork(), {"x": 1.0}
    for rate in (0.1, 0.3):
        settings = {"train__optimizer": "twice", "train__learning_rate": rate}
        config = configure(tiny_config("a.tsv", **settings, train__clip_norm=0))
        optimizer = shared.programs_for(config, (None, 9)).optimizer
        assert optimizer.update(ones, optimizer.init(ones), ones)[0]["x"] == -2 * rate


def test_stopping_the_search_for_words_early_changes_no_probability(monkeypatch):
    model, prompt = attnlab.load(TRANSFORMER_TEXT), "The dog barks. The"
    early = dict(model.next_words(prompt, 4))
    monkeypatch.setattr("attnlab.inference.next_words._NEGLIGIBLE", 0)
    assert early == pytest.approx(dict(model.next_words(prompt, 4)), rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [1, 16, 70])
def test_transposed_kernels_change_no_logit_and_can_still_be_read(rows):
    model = attnlab.load(TRANSFORMER)
    graph, params = model._trained.graph, model.params
    transposed = graph.transposed(params)
    assert transposed.keys() != params.keys()
    batch = Batch.of(*[fill_rows([[[4 + n % 5]] for n in range(rows)], rows, 1)] * 2)
    logits = jax.jit(lambda params: graph.bind(params)(batch))
    np.testing.assert_allclose(logits(transposed), logits(params), atol=1e-4)
    layer = graph.bind(transposed).decoder.stack.layers[0].feed_forward.expand
    wanted = params["decoder.stack.layers.0.feed_forward.expand.kernel"]
    np.testing.assert_array_equal(layer.kernel[...], wanted)


@pytest.mark.slow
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


@pytest.fixture
def with_new_cache(tmp_path, monkeypatch):
    """Runs a command as a new process, and returns its output and the search programs on disk."""
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    variables = {"XDG_CACHE_HOME": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}

    def run(*command, stdin=None):
        out, _ = finish(start(*command, environment=variables), stdin)
        return out, {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*_rows*-cache")}

    return run


@pytest.mark.slow
def test_a_repeated_command_finds_its_programs_on_disk(with_new_cache):
    command = "translate", f"--workdir={LSTM}", "--beam_size=1"
    out, programs = with_new_cache(*command, stdin="a b c\n")
    assert out == "c b a\n" and any("search_rows" in path.name for path in programs)
    assert with_new_cache(*command, stdin="a b c\n") == (out, programs)


@pytest.mark.slow
@pytest.mark.parametrize("is_long", [True, False])
def test_a_long_run_leaves_the_programs_for_one_line_on_disk(with_new_cache, tmp_path, is_long):
    plugin = tmp_path / "long.py"
    plugin.write_text(
        f"from attnlab.training import run\nrun._LONG_RUN_SECONDS = {-1 if is_long else 1e9}"
    )
    flags = tiny_flags(write_reversals(tmp_path / "pairs.tsv"), tmp_path / "run", plugins=plugin)
    _, after_training = with_new_cache(*flags)
    command = "translate", f"--workdir={tmp_path / 'run'}", "--trust_code"
    _, after_translating = with_new_cache(*command, stdin="a b c\n")
    assert (after_translating == after_training) == is_long


def test_no_cache_where_it_cannot_be_written(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setattr("os.environ", environment := {"XDG_CACHE_HOME": str(tmp_path / "file")})
    use_compilation_cache()
    assert list(environment) == ["XDG_CACHE_HOME"]
