"""What lets a model outgrow one device, and what can be shown of accelerators on a CPU."""

import json

import jax
import numpy as np
import pytest
import tensorflow_datasets as tfds

import attnlab
from attnlab.data.readers.multi30k import OfflineInfo
from attnlab.inference import compiled
from attnlab.models.build import build_graph
from attnlab.runs.config import resolve
from attnlab.runs.metrics_log import read_metrics
from attnlab.runs.migrations import read_config
from attnlab.runs.workdir import Workdir
from attnlab.runtime import devices
from attnlab.training import loop
from attnlab.training.optimizer import make_schedule
from attnlab.training.setup import set_up
from tests.support import (
    TRANSFORMER,
    assert_identical,
    batch_of,
    config_of,
    finish,
    start,
    stored_params,
    tiny_flags,
)

PAIRS = [([3, 4, 1], [5, 1]), ([5, 1], [3, 4, 5, 1])]


def _model(kind, layers=1, **more):
    sides = {"kind": kind, "layers": layers}
    each = {f"model__{s}__{key}": x for s in ("encoder", "decoder") for key, x in sides.items()}
    config = config_of(model__features=16, **each, **more)
    return config, build_graph(config, None, 9)


@pytest.mark.slow
def test_sharded_state_on_four_devices_and_restored_on_fewer(corpus, tmp_path, monkeypatch):
    four, plugin = {"JAX_NUM_CPU_DEVICES": "4"}, tmp_path / "measure.py"
    plugin.write_text(
        "import collections, jax\n"
        "from attnlab.training.loop import Trainer\n"
        "def measured(trainer, *options, train=Trainer.train):\n"
        "    reason, held = train(trainer), collections.Counter()\n"
        "    for array in (leaves := jax.tree.leaves(trainer._state)):\n"
        "        held.update({s.device: s.data.nbytes for s in array.addressable_shards})\n"
        "    print([size / sum(x.nbytes for x in leaves) for size in held.values()])\n"
        "    return reason\n"
        "Trainer.train = measured\n"
    )
    # A large epsilon keeps Adam from blowing up the rounding errors in gradients of zero.
    smooth = {"train__adam_epsilon": 1e-3, "train__clip_norm": 0.5, "train__eval_every": 6}
    runs = {
        sharded: start(
            *tiny_flags(corpus, tmp_path / str(sharded), **smooth, train__shard_state=sharded),
            f"--config.plugins={plugin}",
            environment=four,
        )
        for sharded in (False, True)
    }
    whole, parts = (json.loads(finish(run)[0].splitlines()[0]) for run in runs.values())
    assert whole == [1] * 4
    assert parts == pytest.approx([0.25] * 4, abs=0.01)
    got, wanted = stored_params(tmp_path / "True"), stored_params(tmp_path / "False")
    for name in wanted:
        np.testing.assert_allclose(got[name], wanted[name], atol=1e-6, rtol=0, err_msg=name)

    monkeypatch.setattr(loop.Trainer, "train", loop.Trainer.train)  # undoes the plugin afterwards
    saved = Workdir(tmp_path / "True")
    for count in (1, 2):
        with monkeypatch.context() as patch:
            patch.setattr(jax, "devices", lambda count=count: jax.local_devices()[:count])
            with set_up(read_config(saved), saved) as run:
                trainer = loop.Trainer(run)
        assert trainer.mesh.size == count
        assert_identical(devices.fetch(trainer._state.params), got)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("kind", ["transformer", "lstm", "convs2s", "bytenet", "neural_gpu"])
def test_remat_keeps_less_and_gives_the_same_gradient(kind):
    batch, key, results = batch_of(PAIRS), jax.random.key(0), []
    for remat in (False, True):
        _, graph = _model(kind, 2, model__remat=remat, model__attention__score="mlp")
        params = graph.initialise(0)

        def loss(params, graph=graph):
            return (graph.bind(params)(batch, key) ** 2).mean()

        kept = jax.tree.leaves(jax.eval_shape(lambda p, loss=loss: jax.vjp(loss, p)[1], params))
        activations = sum(x.size for x in kept) - graph.parameter_count
        results.append((activations, jax.jit(jax.grad(loss))(params)))
    (usual, wanted), (less, got) = results
    assert less < (0.7 if kind == "lstm" else 0.6) * usual  # a recurrence keeps little anyway
    for name in wanted:
        np.testing.assert_allclose(got[name], wanted[name], atol=1e-5, err_msg=name)


@pytest.mark.slow
def test_translating_in_bfloat16():
    exact, rough = (attnlab.load(TRANSFORMER, dtype=one) for one in ("float32", "bfloat16"))
    wanted, got = (model.search("a b c d", beam_size=2)[0] for model in (exact, rough))
    assert got.text == wanted.text
    assert 0 < abs(got.log_prob - wanted.log_prob) < 0.1


def test_running_out_of_memory_names_the_settings(cli, corpus, tmp_path, monkeypatch):
    def greedy(*arguments):
        return lambda *inputs: jax.numpy.zeros((2**25, 2**25)).block_until_ready()

    monkeypatch.setattr("attnlab.training.programs.Programs.train_step", greedy)
    assert "train.microbatches" in cli(*tiny_flags(corpus, tmp_path)).refusal
    monkeypatch.setattr(compiled, "compile_function", lambda *a, **k: greedy())
    assert "--batch_size" in cli("translate", f"--workdir={TRANSFORMER}", stdin="a\n").refusal


def test_a_gpu_that_jax_cannot_use_draws_a_warning(cli, tmp_path, monkeypatch):
    def log():
        return cli("translate", f"--workdir={TRANSFORMER}").err

    monkeypatch.setattr(devices, "_DEVICE_FILES", tmp_path)
    monkeypatch.delenv("JAX_PLATFORMS")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert "GPU" not in log()
    (tmp_path / "nvidia0").touch()
    assert "GPU that JAX cannot use" in log()
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    assert "GPU" not in log()


def test_wmt_base_has_the_size_and_the_schedule_of_the_paper():
    config = resolve(attnlab.load_config("wmt_base"))
    count = build_graph(config, None, 37_000).parameter_count
    attention, feed_forward, norm = 4 * (512 * 512 + 512), 2 * 512 * 2048 + 2048 + 512, 2 * 512
    assert count == 37_000 * 513 + 18 * attention + 12 * feed_forward + 30 * norm
    assert count == pytest.approx(65e6, rel=0.03)  # its table 3
    for step in (1, 1000, 4000, 50_000):  # its equation 3
        wanted = 512**-0.5 * min(step**-0.5, step * 4000**-1.5)
        assert make_schedule(config.train)(step - 1) == pytest.approx(wanted, rel=1e-5)


class Wmt14Translate(tfds.core.GeneratorBasedBuilder, skip_registration=True):
    """A few lines under the real data set's names."""

    VERSION = tfds.core.Version("1.0.0")
    BUILDER_CONFIGS = (tfds.core.BuilderConfig(name="de-en"),)

    def _info(self):
        features = tfds.features.Translation(languages=("de", "en"))
        return OfflineInfo(builder=self, features=features, supervised_keys=("de", "en"))

    def _split_generators(self, dl_manager):
        sizes = {"train": 12, "validation": 2, "test": 2}
        return {split: self._generate_examples(split, size) for split, size in sizes.items()}

    def _generate_examples(self, split, size):
        return ((n, {"de": f"Hund {split} {n}", "en": f"dog {split} {n}"}) for n in range(size))


@pytest.mark.slow
def test_wmt_base_takes_steps(cli, tmp_path):
    """Narrow and shallow, to save time."""
    builder = Wmt14Translate(data_dir=tmp_path, file_format="array_record")
    builder.download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False)
    )
    changes = ["train.steps=3", "train.log_every=1", "search.length_margin=2"]
    changes += ["search.beam_size=1", "model.features=32"]
    changes += ["model.encoder.layers=1", "model.decoder.layers=1", f"data.tfds_dir={tmp_path}"]
    flags = [f"--config.{change}" for change in changes]
    outcome = cli("--config=wmt_base", f"--workdir={tmp_path / 'run'}", *flags)
    assert outcome.lines[0].startswith("test set, 2 items")
    assert Workdir(tmp_path / "run").read_split("test")[0].source.startswith("dog")
    losses = [row["loss"] for row in read_metrics(Workdir(tmp_path / "run"))]
    assert losses[2] < losses[0]
