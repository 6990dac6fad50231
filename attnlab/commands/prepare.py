"""`attnlab prepare`"""

import jax
from absl import flags

from attnlab.commands import chosen
from attnlab.data.corpora import prepare_data_sets
from attnlab.runs.workdir import Workdir
from attnlab.training.setup import set_up


def run(values: flags.FlagValues, overrides: dict[str, str]) -> None:
    jax.config.update("jax_platforms", "cpu")  # leaves the accelerators to others
    config = chosen.config(values, overrides)
    prepare_data_sets(config.data)
    with set_up(config, Workdir(chosen.new_workdir(values))) as prepared:
        lines = prepared.data.summary.lines()
    print("\n".join(lines))
