"""A sample of the code tells a changed formula from another device's rounding."""

import inspect
import json

import jax
import jax.numpy as jnp
import pytest
from jax._src.lax import lax

import attnlab
from attnlab.runs.config import resolve_stored
from attnlab.runs.migrations import read_config
from attnlab.runs.workdir import Workdir
from attnlab.training import optimizer
from attnlab.training.code_sample import _format_3_update_sizes, computes_the_same, sample_code
from attnlab.training.configuring import configure
from tests.support import tiny_flags, write_reversals

MUON_EDITS = [
    ("range(5)", "range(4)"),
    ("3.4445", "3.4"),
    ("0.2 * shape[1]", "0.25 * shape[1]"),
    ("0.2 * shape[1]", "0.2 * shape[0]"),
    ("trace(0.95", "trace(0.9"),
    ("nesterov=True", "nesterov=False"),
    ('n.endswith("kernel")', 'n.endswith(("kernel", "table"))'),
]


def _edit_muon(patch, old, new):
    """Runs the optimizer's source with one edit, as a user's checkout would."""
    names = dict(vars(optimizer), register_optimizer=lambda name: lambda cls: cls)
    source = "\n".join(map(inspect.getsource, (optimizer._orthogonalised, optimizer.Muon)))
    assert old in source
    exec(source.replace(old, new), names)
    patch.setattr(optimizer.Muon, "__call__", names["Muon"].__call__)


def _multiply_as_a_tpu(patch):
    """By default, a TPU rounds the factors of each product to bfloat16."""
    bind = lax.dot_general_p.bind

    def rounding_bind(*factors, precision, **options):
        if precision is None:
            factors = [jax.lax.reduce_precision(x, 8, 7) for x in factors]
        return bind(*factors, precision=precision, **options)

    patch.setattr(lax.dot_general_p, "bind", rounding_bind)
    jax.clear_caches()
    assert jnp.full((1, 1), 1.001) @ jnp.ones((1, 1)) == 1


@pytest.fixture
def stored(tmp_path):
    """Makes a workdir that holds the code sample of a preset."""

    def make(preset):
        config = configure(attnlab.load_config(preset, {"data.train": "reverse:train"}))
        (tmp_path / "manifest.json").write_text(json.dumps({"probe": sample_code(config)}))
        return Workdir(tmp_path), config

    yield make
    jax.clear_caches()


@pytest.mark.slow
def test_every_edit_of_muons_formula_is_noticed(stored, monkeypatch):
    workdir, config = stored("default")
    monkeypatch.setattr(
        "attnlab.training.code_sample._outputs", lambda *_: outputs
    )  # which saves time
    outputs = workdir.manifest()["probe"]["outputs"]
    for old, new in [*MUON_EDITS, ("range(5)", "[0] * 5")]:
        with monkeypatch.context() as patch:
            _edit_muon(patch, old, new)
            assert computes_the_same(workdir, sample_code(config)) == (new == "[0] * 5"), new


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("preset", ["default", "transformer_lm"])
def test_a_tpus_rounding_is_no_change(stored, monkeypatch, preset):
    workdir, config = stored(preset)
    with monkeypatch.context() as patch:
        _multiply_as_a_tpu(patch)
        assert computes_the_same(workdir, sample_code(config))


@pytest.mark.slow
def test_a_muon_run_with_the_probe_of_format_3_resumes_and_is_watched_from_then_on(
    cli, tmp_path, monkeypatch
):
    corpus, workdir = write_reversals(tmp_path / "pairs.tsv"), Workdir(tmp_path / "run")
    flags = tiny_flags(corpus, workdir, train__optimizer="muon", train__steps=2)
    assert cli(*flags).status == 0
    config = resolve_stored(read_config(workdir), optimizer.CHOICES)
    numbers = workdir.manifest()["probe"]["outputs"] + _format_3_update_sizes(config)
    workdir.update_manifest(probe=numbers)
    assert "Resuming from step 2" in cli(*flags, "--config.train.steps=3").err
    _edit_muon(monkeypatch, "range(5)", "range(4)")
    assert "computes something else" in cli(*flags, "--config.train.steps=4").refusal
