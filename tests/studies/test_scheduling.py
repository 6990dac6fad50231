"""Which runs a study starts, and in what order. The workers are stand-ins that train nothing."""

import errno
import shutil
from pathlib import Path

import pytest

from attnlab.errors import Diverged, Locked
from attnlab.studies import running
from tests.studies.conftest import BEST_RATE, Killed, results_in, states

pytestmark = pytest.mark.usefixtures("faults", "only_the_csv_file")
WINNER = f"narrow, learning_rate={BEST_RATE}"


@pytest.fixture
def tuned(study):
    def command(*rates):
        variants = {"narrow": {}, "wide": {"model.features": 32}}
        tune = {"train.learning_rate": list(rates)}
        return study(variants=variants, metric="accuracy", tune=tune, seeds=[0, 1])

    return command


@pytest.fixture
def finished(cli, tuned, tmp_path):
    """An undisturbed study: its command, its results, and the folders of the baseline's winner."""
    command = tuned(0, BEST_RATE, 1e30)  # too low, right, and one that diverges
    assert cli(*command).status == 0
    listed = cli(*command, "--dry_run").runs
    trial, *seeds = (Path(folder) for _, name, folder in listed if name.startswith(WINNER))
    return command, results_in(tmp_path / "out"), trial, seeds


def test_trials_come_first_and_nothing_runs_twice(cli, finished, jobs):
    command, results, _, _ = finished
    assert cli(*command).status == 0
    assert [job["trial"] for job in jobs] == [True] * 6 + [False] * 4
    assert [row[1:3] for row in results] == [[f"learning_rate={BEST_RATE}", "90 89"]] * 2


@pytest.mark.slow
def test_a_winner_at_the_edge_widens_the_grid_three_times_at_most(cli, tuned):
    command = tuned(1e-7, 1e-6)
    assert "lies at the edge" in " ".join(cli(*command).out.split())
    names = [name for _, name, _ in cli(*command, "--dry_run").runs]
    rates = "1e-07", "1e-06", "1e-05", "0.0001", "0.001"
    assert names[:5] == [f"narrow, learning_rate={rate}, seed 1000 (tuning)" for rate in rates]
    assert names[10] == "narrow, learning_rate=0.001, seed 0"


@pytest.mark.slow
def test_a_trial_that_never_ends_rules_nothing_out(
    cli, finished, jobs, faults, tmp_path, monkeypatch
):
    command, wanted, trial, _ = finished
    monkeypatch.setattr(running, "_SECONDS_OF_PATIENCE", -1)
    shutil.rmtree(trial)
    for error, tries in (Killed(), 3), (Locked("Taken."), 1), (OSError(errno.EIO, "Fault"), 1):
        jobs.clear()
        faults[trial] = error
        outcome = cli(*command)
        assert WINNER in outcome.refusal and not outcome.out
        assert [job["workdir"] for job in jobs] == [str(trial)] * tries  # and so no seed ran
    faults.clear()
    assert cli(*command).status == 0 and results_in(tmp_path / "out") == wanted


@pytest.mark.slow
def test_files_that_a_power_cut_left_short_are_made_again(cli, finished, tmp_path):
    command, wanted, trial, (seed, _) = finished
    (diverged, *_) = tmp_path.glob("out/runs/*/diverged.json")
    for path in (trial / "trial.json", seed / "outcome.json", diverged):
        path.write_bytes(path.read_bytes()[:20])
    assert cli(*command).status == 0 and results_in(tmp_path / "out") == wanted
    assert "begun" not in states(cli, *command)


@pytest.mark.slow
def test_shards_end_as_the_whole_study_does_when_a_trial_diverges(cli, tuned, jobs, tmp_path):
    command = tuned(BEST_RATE, 1e30)  # the winner lies at the edge, so the grid widens too
    for shard in ("0/2", "1/2") * 2:
        assert cli(*command, f"--shard={shard}").status == 0
    folders = [job["workdir"] for job in jobs]
    assert len(set(folders)) == len(folders) == 2 * (3 + 2)
    assert cli(*command, f"--workdir={tmp_path / 'whole'}").status == 0
    assert results_in(tmp_path / "out") == results_in(tmp_path / "whole")


def test_a_diverged_seed_is_a_result_that_the_report_names(cli, finished, jobs, faults):
    command, _, _, (_, seed) = finished
    shutil.rmtree(seed)
    faults[seed] = Diverged("Not finite.")
    assert "It diverged" in cli(*command).refusal
    jobs.clear()
    assert "baseline (1 of 2 diverged)" in cli(*command, "--shard=0/2").out and not jobs


def test_seeds_are_added_until_their_counts_can_tell(cli, study, jobs, tmp_path):
    variants = {"steady": {}, "lucky": {"train.freeze": "*_table"}}

    def results(most_seeds, *flags):
        command = study(
            variants=variants, metric="accuracy", seeds=[0, 1, 2], most_seeds=most_seeds
        )
        assert cli(*command, *flags).status == 0
        _, (_, _, scores, verdict) = results_in(tmp_path / "out")
        return len(scores.split()), verdict

    count, verdict = results(4)  # so few more would not settle it, so none is trained
    assert count == 3 and verdict.startswith("cannot tell (needs about")
    count, verdict = results(30)
    assert 3 < count <= 30 and verdict.startswith("worse")
    assert len({job["workdir"] for job in jobs}) == len(jobs) == 2 * count
    assert results(30, "--seeds=0,1,2")[0] == 3
