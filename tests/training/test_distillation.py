"""A student learns from a teacher: the losses, the shared weights, and the checks."""

import json
import shutil

import jax
import numpy as np
import optax
import pytest
from scipy import special

import attnlab
from attnlab.batch import text_batch
from attnlab.errors import UserError
from attnlab.models.build import build_graph
from attnlab.runs.metrics_log import read_metrics
from attnlab.runs.pytrees import read_pytree
from attnlab.runs.workdir import Workdir
from attnlab.runtime.devices import make_mesh, place
from attnlab.training import loss
from attnlab.training.distillation import Distillation
from attnlab.training.loop import Trainer
from attnlab.training.setup import set_up
from attnlab.training.step import TrainState, make_train_step
from tests.support import (
    IMPORTED,
    LSTM,
    TRANSFORMER,
    TRANSFORMER_TEXT,
    assert_identical,
    config_of,
    settings,
    stored_params,
    story,
)

LLAMA = IMPORTED / "imported_llama"
SMALL = {"model__features": 8, "model__decoder__layers": 2, "model__encoder__kind": "none"}
SMALL |= {"model__dropout": 0, "model__attention__heads": 2}
LAYER_1 = "decoder.stack.layers.1"
WINDOWS = [[3, 4, 5, 6, 7, 8, 3], [8, 7, 3, 3]]


@pytest.fixture(scope="module")
def book(tmp_path_factory):
    (path := tmp_path_factory.mktemp("text") / "book.txt").write_text("\n".join(story(60)))
    return path


def _config(book, **values):
    usual = {"data.train": str(book), "data.window": 16, "train.batch_tokens": 32}
    usual |= {"train.init_from": str(LLAMA), "train.teacher": str(LLAMA), "train.steps": 4}
    usual |= {"train.eval_every": 2, "train.dev_items": 1, "train.learning_rate": 0.01}
    usual |= {"model.decoder.mixers": "attention,gated_delta"}
    return attnlab.load_config("language_model", usual | settings(**values))


@pytest.fixture(scope="module")
def graphs():
    """A student, whose second mixer is new, and its teacher."""
    mixers = "attention,gated_linear", "attention"
    return [build_graph(config_of(**SMALL, model__decoder__mixers=x), None, 9) for x in mixers]


@pytest.mark.parametrize("chunk", [5, 12])
def test_the_divergence_and_its_gradient_equal_optax(graphs, chunk, monkeypatch):
    monkeypatch.setattr(loss, "_CPU_CHUNK", 1)
    monkeypatch.setattr(loss, "_FEWEST_TOKENS", chunk)
    wide = build_graph(config_of(**SMALL | {"model__features": 12}), None, 9)
    student, teacher, batch = graphs[0], wide.bind(wide.initialise(1)), text_batch(WINDOWS, 2, 6)

    def plain(params):
        log_q = jax.nn.log_softmax(student.bind(params)(batch))
        return (
            3 * (optax.kl_divergence(log_q, jax.nn.softmax(teacher(batch))) * batch.weights).sum()
        )

    def chunked(params):
        return 3 * loss.summed_divergence(student.bind(params), teacher, batch)[0]

    got, wanted = (jax.jit(jax.value_and_grad(f))(student.initialise(0)) for f in (chunked, plain))
    assert wanted[0] > 1
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4), got, wanted)


@pytest.mark.slow
def test_a_new_mixer_reads_its_teachers_input_whatever_the_layers_below_do():
    teacher = attnlab.load(LLAMA)
    text = "The cat purrs."
    outputs = teacher.activations(text, ["decoder:0.residual", "decoder:1.mixer"])
    stream, wanted = np.asarray(outputs["decoder:0.residual"]), outputs["decoder:1.mixer"]
    overrides = {"model.decoder.mixers": "window", "model.window.size": 2}
    student = attnlab.load(LLAMA, overrides=overrides)
    layer = student.module.decoder.stack.layers[1]
    written = layer.self_attention(layer.self_residual.before(stream[None]))[0]
    by_hand = np.mean((written - wanted)[1:] ** 2) / np.var(np.asarray(wanted)[1:])

    ids = student._trained.kind.input_ids(text)
    batch = text_batch([[*ids, 3]], 2, len(ids) + 3)
    distillation = Distillation(teacher._trained.graph, ("decoder.stack.layers.0", LAYER_1))
    errors, _ = distillation.summed_losses(student.module, teacher.module, batch)
    assert min(errors) > 0.01
    assert float(errors[1]) / len(ids) == pytest.approx(float(by_hand), rel=1e-4)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("layers", [(LAYER_1,), ()])
@pytest.mark.parametrize(
    ("devices", "options"),
    [(2, {"shard_state": True}), (2, {"parallelism": "pmap"}), (1, {"microbatches": 2})],
)
def test_any_split_of_the_batch_gives_the_same_step(graphs, layers, devices, options):
    student, teacher = graphs
    distillation, batch = Distillation(teacher, layers), text_batch(WINDOWS, 2, 6)
    frozen = student.shapes.keys() - student.mixer_parameters([LAYER_1])
    first, teachers = jax.device_get((student.initialise(0), teacher.initialise(1)))

    def mean_loss(params):
        parts, _ = distillation.summed_losses(student.bind(params), teacher.bind(teachers), batch)
        return parts.mean() / batch.weights.sum()

    wanted = jax.jit(jax.grad(mean_loss))(first)
    mesh, descent = make_mesh(jax.devices()[:devices]), optax.sgd(1.0)
    step = make_train_step(
        student, descent, mesh, frozen=frozen, distillation=distillation, **options
    )
    sharded = options.get("shard_state", False)
    step.teacher.update(place(teachers, mesh, sharded))
    state = place(TrainState(np.int32(0), first, descent.init(first)), mesh, sharded)
    after, _ = step(state, batch)
    assert max(np.abs(wanted[name]).max() for name in first.keys() - frozen) > 1e-3
    for name, array in after.params.items():
        gradient = 0 * array if name in frozen else wanted[name]
        np.testing.assert_allclose(first[name] - array, gradient, atol=1e-4, err_msg=name)
        assert (array is state.params[name]) == (name in frozen)


def test_the_layers_run_picks_its_best_step_by_its_error_and_stands_alone(book, tmp_path):
    teacher = shutil.copytree(LLAMA, tmp_path / "teacher")
    own = {"train__teacher": str(teacher), "train__init_from": str(teacher)}
    results = attnlab.train(_config(book, train__distill="layers", **own), run := tmp_path / "run")
    rows = read_metrics(Workdir(run))
    errors = {row["step"]: row["layer_error"] for row in rows if row["split"] == "dev"}
    assert results["best_step"] == min(errors, key=errors.get) > 0
    assert all("loss" not in row for row in rows if row["split"] == "train")
    assert "error of the new mixers" in (run / "report.html").read_text()

    shutil.rmtree(teacher)
    params, parents = attnlab.load(run).params, attnlab.load(LLAMA).params
    trained = {name for name in params if name.startswith(f"{LAYER_1}.self_attention.")}
    assert results["trainable_parameters"] == sum(params[name].size for name in trained)
    assert_identical(
        {name: params[name] for name in params.keys() - trained},
        {name: parents[name] for name in params.keys() - trained},
    )
    assert read_pytree(run / "checkpoints/4/params").keys() == trained
    assert read_pytree(run / "checkpoints/frozen/params").keys() == params.keys() - trained

    shutil.rmtree(run / "checkpoints/frozen")
    with pytest.raises(UserError, match="frozen parameters, is missing or damaged"):
        attnlab.load(run)


@pytest.mark.slow
def test_the_dev_kl_is_that_of_the_two_models_logits(book, tmp_path):
    attnlab.train(_config(book, data__window=64), tmp_path)
    student, teacher = attnlab.load(tmp_path, checkpoint="last"), attnlab.load(LLAMA)
    kind = student._trained.kind
    dev = kind.examples(Workdir(tmp_path).read_split("dev"), student.config.data, 1)
    public, divergences = np.array(kind.tokenizer.public_ids()), []
    for window in kind.training_requests(dev):
        ids = public[window.tokens[:-1]]
        p, q = (special.softmax(model.apply({}, ids), axis=-1) for model in (teacher, student))
        divergences += list(special.rel_entr(p, q).sum(axis=-1))
    last = [row for row in read_metrics(Workdir(tmp_path)) if row["split"] == "dev"][-1]
    assert last["kl"] == pytest.approx(np.mean(divergences), rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("distill", ["layers", "logits"])
def test_a_resumed_run_ends_as_one_that_never_stopped(book, tmp_path, distill):
    own = {"train__distill": distill, "train__freeze": "*_table", "train__schedule": "constant"}
    attnlab.train(_config(book, **own), tmp_path / "whole")
    attnlab.train(_config(book, **own, train__steps=2), tmp_path / "halves")
    written = (tmp_path / "halves/checkpoints/frozen").stat().st_mtime_ns
    attnlab.train(_config(book, **own), tmp_path / "halves")
    assert_identical(stored_params(tmp_path / "whole"), stored_params(tmp_path / "halves"))
    assert (tmp_path / "halves/checkpoints/frozen").stat().st_mtime_ns == written

    model = attnlab.load(LLAMA)
    model.with_params({"target_table": 2 * model.params["target_table"]}).save(tmp_path / "other")
    with pytest.raises(UserError, match=r"the content of train\.teacher has changed"):
        attnlab.train(
            _config(book, **own, train__teacher=str(tmp_path / "other")), tmp_path / "whole"
        )


@pytest.mark.slow
def test_only_frozen_weights_are_shared_with_the_teacher(book, tmp_path):
    with set_up(_config(book, train__freeze="*.layers.0.*"), Workdir(tmp_path)) as run:
        trainer = Trainer(run)
    params, teachers = trainer._state.params, trainer._step.teacher
    shared = {name for name in teachers if teachers[name] is params.get(name)}
    assert shared == {name for name in teachers if ".layers.0." in name}


@pytest.mark.slow
@pytest.mark.parametrize(
    "own",
    [
        {"train__distill": "layers", "model__encoder__mixers": "gated_linear"},
        {"model__decoder__mixers": "window", "model__window__size": 2},
    ],
)
def test_an_encoder_decoder_learns_from_its_teacher(tmp_path, corpus, own):
    usual = {"train__init_from": str(TRANSFORMER), "train__teacher": str(TRANSFORMER)}
    usual |= {"data__train": str(corpus), "train__steps": 20, "train__learning_rate": 3e-3}
    attnlab.train(attnlab.load_config("transformer", settings(**usual, **own)), tmp_path)
    name = "layer_error" if "train__distill" in own else "kl"
    first, last = (row[name] for row in read_metrics(Workdir(tmp_path)) if row["split"] == "dev")
    assert last < 0.9 * first


@pytest.mark.slow
def test_a_study_compares_students_of_one_teacher(cli, book, tmp_path):
    usual = dict(attnlab.config.layers.layer(_config(book, train__distill="layers")))
    variants = {name: {"model.decoder.mixers": name} for name in ("gated_delta", "window")}
    del usual["model.decoder.mixers"], usual["train.learning_rate"]
    (path := tmp_path / "study.py").write_text(
        f"import attnlab\ndef get_study():\n    return attnlab.Study(base='language_model', "
        f"settings={usual}, variants={variants}, seeds=[0], tune={{'train.learning_rate': [0.01]}})"
    )
    lines = cli("study", f"--config={path}", f"--workdir={tmp_path / 'study'}").lines
    assert [line.split()[0] for line in lines[1:3]] == list(variants)
    for run in (tmp_path / "study/runs").iterdir():
        assert json.loads((run / "config.json").read_text())["train"]["teacher"] == str(LLAMA)


@pytest.mark.parametrize(
    ("own", "message"),
    [
        ({"train__teacher": str(TRANSFORMER_TEXT)}, "has another vocabulary"),
        ({"train__teacher": str(LSTM)}, "another kind of corpus"),
        ({"train__teacher": "nowhere"}, "nowhere does not exist"),
        ({"train__teacher": "", "train__distill": "layers"}, "It needs train.teacher"),
        ({"train__label_smoothing": 0.1}, "a run without train.teacher"),
        ({"train__distill": "layers", "model__decoder__mixers": "attention"}, "and none does"),
        ({"train__distill": "layers", "model__decoder__layers": 3}, "at its width and depth"),
        ({"train__distill": "layers", "train__freeze": "*.self_attention.*"}, "no parameter to"),
    ],
)
def test_a_bad_teacher_is_refused_before_training(book, tmp_path, own, message):
    with pytest.raises(UserError, match=message):
        attnlab.train(_config(book, **own), tmp_path)
    assert not Workdir(tmp_path).steps()
