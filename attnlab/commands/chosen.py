"""Turns the flags that several commands share into a config, a model or a search."""

from pathlib import Path

from absl import flags
from ml_collections import ConfigDict

from attnlab.commands.flags import READING
from attnlab.config.layers import override
from attnlab.data.corpora import for_other_files
from attnlab.runs.config import load_config, parse_overrides
from attnlab.runs.workdir import Workdir
from attnlab.runtime.storage import locate
from attnlab.search.options import OPTIONS, SearchOptions, search_options
from attnlab.trained.loading import load_trained
from attnlab.trained.model import TrainedModel


def config(values: flags.FlagValues, overrides: dict[str, str]) -> ConfigDict:
    return load_config(values.config, parse_overrides(overrides))


def new_workdir(values: flags.FlagValues) -> str:
    return f"runs/{Path(values.config).stem}" if values.workdir is None else values.workdir


def split_workdirs(given: str) -> list[Workdir]:
    """Splits a list of workdirs at its commas, unless a folder has that very name."""
    is_one = "," not in given or locate(given).exists()
    return list(map(Workdir, [given] if is_one else given.split(",")))


def model(values: flags.FlagValues, overrides: dict[str, str]) -> TrainedModel:
    if "beam_size" in values:
        search(values)  # a mistake in the search flags should not wait for the model to load
    return load_trained(
        [workdir for given in values.workdir for workdir in split_workdirs(given)],
        checkpoint=values.checkpoint,
        average=values.average,
        trust_code=values.trust_code,
        batch_size=values.batch_size,
        dtype=values.dtype,
        precision=values.precision,
        without_heads=list(filter(None, values.without_heads or ())),
        overrides=parse_overrides(overrides),
    )


def search(values: flags.FlagValues, run_config: ConfigDict | None = None) -> SearchOptions:
    defaults = run_config and run_config.search
    return search_options(defaults, **{name: values[name].value for name in OPTIONS})


def reading(values: flags.FlagValues, run_config: ConfigDict) -> ConfigDict:
    """The data settings under which a file that the user names is read."""
    given = {flag.name: values[flag.name].value for flag in READING}
    given = {name: value for name, value in given.items() if value is not None}
    return override(for_other_files(run_config.data), given)
