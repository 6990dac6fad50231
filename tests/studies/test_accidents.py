"""A killed, locked or stale run is run again. It is never counted, and never rules anything out."""

import contextlib
import errno
import json
import shutil
from pathlib import Path

import pytest

from attnlab.errors import Locked
from attnlab.runs import checkpoints
from attnlab.runs.workdir import Workdir
from attnlab.studies import outcomes, running, worker
from attnlab.training import loop, run, sources
from tests.conftest import share_programs
from tests.studies.conftest import BEST_RATE, Killed, results_in, states
from tests.support import IMPORTS_ITS_FORMULA

pytestmark = pytest.mark.usefixtures("only_the_csv_file")
TUNED = {
    "variants": {"narrow": {}, "wide": {"model.features": 32}},
    "metric": "accuracy",
    "tune": {"train.learning_rate": [0, BEST_RATE, 1e30]},  # too low, right, and one that diverges
    "seeds": [0, 1],
}
FLAGS = "--jobs=1", "--config.train.steps=12", "--config.train.eval_every=6"
FLAGS += ("--config.train.metric=accuracy",)
# For each stage of a run: a function that it calls, and which of its calls meets the accident.
STAGES = {
    "start": (worker, "inputs_stamp", 1),
    "code sample": (run, "_require_same_code", 1),
    "first step": (loop.Trainer, "_take_step", 1),
    "step after a checkpoint": (loop.Trainer, "_take_step", 8),
    "dev score": (loop.Trainer, "_evaluate", 2),
    "last save": (checkpoints, "save", 2),
    "end of training": (run, "read_metrics", 1),
    "test score": (outcomes, "evaluate", 1),
    "writing the outcome": (outcomes, "write_atomically", 1),
}
_PROGRAMS = {}
ACCIDENTS = [Killed(), Locked("Taken."), OSError(errno.EIO, "Input/output error")]


@contextlib.contextmanager
def _accident(jobs, folder, stage, error, times=1):
    """The run in the folder raises the error at that stage. Gives the list of such events."""
    owner, name, number = STAGES[stage]
    original, calls, raised = getattr(owner, name), [], []

    def function(*arguments, **options):
        if len(jobs) > earlier_jobs and jobs[-1]["workdir"] == str(folder):
            calls.append(stage)
            if len(calls) >= number and len(raised) < times:
                raised.append(error)
                raise error
        return original(*arguments, **options)

    earlier_jobs = len(jobs)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, function)
        yield raised


@pytest.fixture
def unchanging_code(monkeypatch):
    """Lets all commands of the tests that edit no code share what is compiled."""
    share_programs(monkeypatch, _PROGRAMS)


@pytest.fixture
def finished(cli, study, jobs, unchanging_code, tmp_path, tmp_path_factory):
    """An undisturbed study: its command, its results, and the folders of the baseline's winner."""
    command, kept = (*study(**TUNED), *FLAGS), tmp_path_factory.getbasetemp() / "undisturbed"
    if not kept.exists():
        assert cli(*command).status == 0
        shutil.copytree(tmp_path / "out", kept)
    shutil.copytree(kept, tmp_path / "out", dirs_exist_ok=True)
    listed = cli(*command, "--dry_run").runs
    winner = f"narrow, learning_rate={BEST_RATE}"
    trial, *seeds = (Path(folder) for _, name, folder in listed if name.startswith(winner))
    assert len(seeds) == 2
    return command, results_in(tmp_path / "out"), trial, seeds


@pytest.mark.slow
def test_an_accident_at_any_stage_of_a_trial_or_a_seed_changes_no_result(
    cli, finished, jobs, tmp_path
):
    command, wanted, trial, (_, seed) = finished
    cases = [(trial, stage) for stage in list(STAGES)[:-2]] + [(seed, stage) for stage in STAGES]
    for index, (folder, stage) in enumerate(cases):
        error = ACCIDENTS[index % len(ACCIDENTS)]
        shutil.rmtree(folder)
        (tmp_path / "out/results.csv").unlink()
        with _accident(jobs, folder, stage, error) as raised:
            status = cli(*command).status
        assert raised, stage
        if isinstance(error, OSError):  # it needs the user, and so is tried by the next command
            assert status == 1
            status = cli(*command).status
        assert (status, results_in(tmp_path / "out")) == (0, wanted), (stage, error)


@pytest.fixture
def with_formula(study, tmp_path):
    """The command of a study in which a plugin imports the module `formula`."""
    (tmp_path / "formula.py").write_text("SCALE = 1.0\n")
    find = "import os, sys\nsys.path.insert(0, os.path.dirname(__file__))\n"
    (plugin := tmp_path / "mine.py").write_text(find + IMPORTS_ITS_FORMULA)
    mine = {"plugins": [str(plugin)], "model.attention.score": "mine"}
    return *study(variants={"plain": {}, "mine": mine}, seeds=[0, 1]), *FLAGS


@pytest.mark.slow
@pytest.mark.parametrize("in_a_library", [False, True])
def test_seeds_of_old_and_new_code_are_never_pooled(
    cli, with_formula, jobs, tmp_path, monkeypatch, in_a_library
):
    if in_a_library:  # whose files the study does not watch
        monkeypatch.setattr("attnlab.studies.plan.imported_user_files", list)
    path, work = tmp_path / "formula.py", worker.Worker.work

    def work_and_edit(_, job):
        ending = work(worker.Worker(lambda message: None), job)  # a new one has compiled nothing
        if "mine-seed0" in job["workdir"]:
            path.write_text("SCALE = 25.0\n")
        return ending

    with monkeypatch.context() as patch:
        patch.setattr(worker.Worker, "work", work_and_edit)
        outcome = cli(*with_formula)
    assert "has changed since the study began" in outcome.refusal
    assert all(line.split()[-5] == "1" for line in outcome.out.splitlines() if line[:4] == "mine")
    if in_a_library:
        monkeypatch.syspath_prepend(tmp_path)
        seeds = ",".join(map(str, tmp_path.glob("out/runs/mine*")))
        flags = f"--compare=a={seeds}", f"--compare=b={seeds}", f"--workdir={tmp_path / 'other'}"
        assert "computes different things" in cli("study", *flags, "--trust_code").refusal
    assert states(cli, *with_formula)[:3] == ["finished", "new", "finished"]


def test_an_edit_of_attnlab_itself_is_noticed(cli, with_formula, jobs, monkeypatch):
    monkeypatch.setattr(sources, "source_hash", lambda _: "edited" if jobs else "as planned")
    assert "has changed since the study began" in cli(*with_formula).refusal


@pytest.mark.slow
def test_stale_scores_and_a_stale_divergence_are_not_counted(cli, with_formula, jobs, tmp_path):
    command, formula = (*with_formula, "--seeds=0"), tmp_path / "formula.py"
    formula.write_text("SCALE = float('nan')\n")
    assert "It diverged" in cli(*command).refusal
    assert states(cli, *command) == ["finished", "diverged"]
    formula.write_text("SCALE = 1.0\n")
    assert cli(*command).status == 0

    for folder in tmp_path.glob("out/runs/*/checkpoints"):  # as a user may, to free the disk
        shutil.rmtree(folder)
    assert states(cli, *command) == ["finished", "finished"]
    formula.write_text("SCALE = 25.0\n")
    assert states(cli, *command) == ["finished", "new"]


KILLS_ONCE = """
import os, pathlib, sys
from attnlab.training.loop import Trainer

take_step = Trainer._take_step

def take_step_or_die(self, batch):
    if self.history.step == 8 and self._train.learning_rate and not os.path.exists({mark!r}):
        pathlib.Path({mark!r}).touch()
        os.kill(os.getpid(), 9)
    take_step(self, batch)

if "worker" in sys.argv[0]:
    Trainer._take_step = take_step_or_die
"""


@pytest.mark.slow
def test_a_real_worker_that_is_killed_or_meets_a_lock_runs_its_trial_again(
    cli, study, tmp_path, monkeypatch, own_registries
):
    plugin = tmp_path / "kill.py"
    plugin.write_text(KILLS_ONCE.format(mark=str(tmp_path / "killed")))
    fields = TUNED | {"tune": {"train.learning_rate": [0, BEST_RATE]}, "seeds": [0]}
    command = *study(**fields), *FLAGS, f"--config.plugins={plugin}"
    locked = cli(*command, "--dry_run").runs[-1][-1]
    (tmp_path / "out").mkdir()
    (tmp_path / "out/.study").touch()
    with contextlib.ExitStack() as other_process:
        other_process.enter_context(Workdir(locked).locked())
        waits = running._Accidents._waits_for_lock
        monkeypatch.setattr(
            running._Accidents,
            "_waits_for_lock",
            lambda *arguments: other_process.close() or waits(*arguments),
        )
        outcome = cli(*command)
    assert outcome.status == 0
    assert "signal 9" in outcome.err and "Another process is training wide" in outcome.err
    assert [row[1] for row in results_in(tmp_path / "out")] == [f"learning_rate={BEST_RATE}"] * 2
    assert json.loads((Path(locked) / "trial.json").read_text())["split"] == "dev"
