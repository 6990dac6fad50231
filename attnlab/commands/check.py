"""`attnlab check`"""

import collections

import jax
from absl import flags

from attnlab import conformance
from attnlab.commands import chosen, cluster
from attnlab.conformance.accelerator import findings, long_sequence_findings, tokens_per_second
from attnlab.errors import UserError, place_in_plugin
from attnlab.models.build import CHOICES
from attnlab.runs.config import parse_overrides
from attnlab.runs.plugins import run_plugin
from attnlab.runtime import hosts
from attnlab.runtime.devices import describe, make_mesh, memory_errors, warn_of_unused_gpu
from attnlab.runtime.storage import locate
from attnlab.training.configuring import configure
from attnlab.training.run import TO_SAVE_MEMORY


def run(values: flags.FlagValues, overrides: dict[str, str]) -> None:
    if values.plugins is not None:
        if values["config"].present:
            raise UserError("--plugins builds small models of its own. Drop --config.")
        _check_parts(values.plugins, overrides)
        return
    config = chosen.config(values, overrides)
    cluster.join(values)
    config = configure(config, needs_corpus=False)
    if config.train.teacher:
        raise UserError("check times a model without a teacher. Add --config.train.teacher=''.")
    warn_of_unused_gpu()
    print(f"JAX {jax.__version__}, {describe(make_mesh(jax.devices()))}", flush=True)
    if jax.default_backend() == "cpu":
        print("There is no accelerator, so the CPU is compared with itself.")
    with hosts.contact_errors():
        hosts.together(lambda: _compare_with_the_cpu(config.train.precision))
        with memory_errors(TO_SAVE_MEMORY):
            speed = tokens_per_second(config)
    print(f"{values.config} in {config.train.dtype} trains on {speed:,.0f} target tokens/s.")


def _check_parts(files: list[str], overrides: dict[str, str]) -> None:
    """Runs a quick pass and, if that finds no fault, all the other checks."""
    names, settings = _parts_in(files), parse_overrides(overrides)
    quick_cases = conformance.cases(*names, settings=settings, quick=True)
    counts = _run_cases(quick_cases)
    if not counts["FAILED"]:
        print("The quick pass found no fault. The other checks take a few minutes.", flush=True)
        done = set(map(str, quick_cases))
        all_cases = conformance.cases(*names, settings=settings)
        counts += _run_cases([case for case in all_cases if str(case) not in done])
    print(f"{counts['passed']} passed, {counts['skipped']} skipped, {counts['FAILED']} failed")
    if counts["FAILED"]:
        raise UserError(
            f"{counts['FAILED']} of the checks failed. Mend the part before you train it. For a "
            f"traceback, run the cases of attnlab.conformance.cases in Python."
        )


def _run_cases(cases: list[conformance.Case]) -> collections.Counter[str]:
    """Prints each outcome under its model's name. Counts the passed, skipped and failed."""
    counts, model = collections.Counter[str](), None
    for case in cases:
        if case.model != model:
            print(model := case.model)
        try:
            outcome = case.run()
        except Exception as error:  # a user's part may raise anything
            outcome = f"FAILED: {_described(error)}"
        counts[outcome.partition(":")[0]] += 1
        print(f"  {case.check:<32}{outcome}", flush=True)
    return counts


def _described(error: Exception) -> str:
    """Gives an error's place in the plugin and its whole message, with further lines indented."""
    message = str(error).strip().replace("\n", "\n    ")
    if isinstance(error, UserError):  # such a message names the place itself
        return message
    kind = "" if isinstance(error, AssertionError) else f"{type(error).__name__}: "
    return f"{place_in_plugin(error)}{kind}{message}"


def _parts_in(files: list[str]) -> list[str]:
    """Runs the files, and returns the names of the parts of a model that they register."""

    def registered() -> set[tuple[str, type]]:
        return {named for registry in CHOICES.values() for named in registry.classes.items()}

    before = registered()
    for file in files:
        run_plugin(locate(file))
    if not (new := registered() - before):
        raise UserError(
            f"--plugins={','.join(files)} registers no score, normaliser, mixer, encoder or "
            f'decoder. Give your class a decorator, such as @register_mixer("name").'
        )
    return sorted({name for name, _ in new})


def _compare_with_the_cpu(precision: str) -> None:
    failed = 0
    for group in (
        findings("transformer", precision),
        findings("lstm", precision),
        long_sequence_findings(),
    ):
        for finding in group:
            failed += not finding.passed
            verdict = "ok" if finding.passed else "FAILED"
            print(f"{finding.name:<44}{verdict:<8}{finding.detail}", flush=True)
    if failed:
        raise UserError(
            f"{failed} of the checks failed. If only the fused path did, train with "
            f"--config.model.attention.fused=False. Else check the driver and JAX's version."
        )
