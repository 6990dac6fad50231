"""Checks a new GPU or TPU against the CPU, then measures its training speed."""

from absl import flags

from attnlab.commands import cluster
from attnlab.commands.train import chosen_config
from attnlab.commands.train import settings_help as settings_help
from attnlab.errors import UserError


def define_flags(values: flags.FlagValues) -> None:
    timed = "A Python file or a preset, whose model is timed. It needs no corpus."
    flags.DEFINE_string("config", "transformer", timed, values)
    cluster.define_flags(values)


def run(values: flags.FlagValues, overrides: dict[str, str]) -> None:
    config = chosen_config(values, overrides)
    cluster.join(values)

    import jax

    from attnlab.conformance.accelerator import tokens_per_second
    from attnlab.runtime import hosts
    from attnlab.runtime.devices import describe, make_mesh, memory_errors, warn_of_unused_gpu
    from attnlab.training.configuring import configure
    from attnlab.training.run import TO_SAVE_MEMORY

    config = configure(config, needs_corpus=False)
    warn_of_unused_gpu()
    print(f"JAX {jax.__version__}, {describe(make_mesh(jax.devices()))}", flush=True)
    if jax.default_backend() == "cpu":
        print("There is no accelerator, so the CPU is compared with itself.")
    with hosts.contact_errors():
        hosts.together(lambda: _compare_with_the_cpu(config.train.precision))
        with memory_errors(TO_SAVE_MEMORY):
            speed = tokens_per_second(config)
    print(f"{values.config} in {config.train.dtype} trains on {speed:,.0f} target tokens/s.")


def _compare_with_the_cpu(precision: str) -> None:
    from attnlab.conformance.accelerator import findings, long_row_findings

    failed = 0
    for group in (
        findings("transformer", precision),
        findings("lstm", precision),
        long_row_findings(),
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
