"""The flags that several commands share, and what they stand for."""

from typing import TYPE_CHECKING, Any

from absl import flags
from ml_collections import ConfigDict

from attnlab.config.layers import override
from attnlab.config.settings import SETTINGS
from attnlab.data.corpora import for_other_files
from attnlab.errors import UserError
from attnlab.runtime.storage import locate
from attnlab.search.options import OPTIONS, SearchOptions, search_options

if TYPE_CHECKING:
    from attnlab.model import Model

CORPUS_HELP = "Pairs: a.de,a.en, a table, or a name such as multi30k:val. Or documents."
_READING = {
    "source_column": "A table's source column, by header or number from 1. By default the run's.",
    "target_column": "A table's target column, in the same way; or that of documents.",
    "separator": "What parts a text table's columns, if not a tab or |||.",
    "sheet": "The sheet to read, in a workbook that has several.",
    "encoding": "Of input that is not UTF-8 and has no byte-order mark, such as cp1252.",
}


def define_model_flags(values: flags.FlagValues, precision: str | None = None) -> None:
    """Without a `precision`, search is as fast as can be, and all else as exact."""
    flags.DEFINE_multi_string("workdir", None, "The run. Repeat it for an ensemble.", values)
    flags.DEFINE_string("checkpoint", "best", "best, last or a step.", values)
    averaged = "Average this many best or last checkpoints."
    flags.DEFINE_integer("average", 1, averaged, lower_bound=1, flag_values=values)
    flags.DEFINE_bool("trust_code", False, "Run the plugins that the workdir holds.", values)
    at_once = "Sentences run at once. By default at most 64 a device, or 128 in greedy search."
    flags.DEFINE_integer("batch_size", None, at_once, lower_bound=1, flag_values=values)
    dtypes = SETTINGS["train.dtype"].choices
    flags.DEFINE_enum("dtype", dtypes[0], dtypes, "bfloat16 is for accelerators.", values)
    products = SETTINGS["train.precision"]
    flags.DEFINE_enum("precision", precision, products.choices, products.meaning, values)
    removed = "Heads whose outputs are set to zero, as in decoder:9.9,cross:3.1."
    flags.DEFINE_list("without_heads", None, removed, flag_values=values)


def define_reading_flags(values: flags.FlagValues) -> None:
    for name, meaning in _READING.items():
        flags.DEFINE_string(name, None, meaning, values)


def define_search_flags(values: flags.FlagValues) -> None:
    definers: dict[type, Any] = {
        bool: flags.DEFINE_bool,
        int: flags.DEFINE_integer,
        float: flags.DEFINE_float,
        str: flags.DEFINE_string,
    }
    for name, setting in OPTIONS.items():
        definers[setting.kind](name, None, setting.describe(), flag_values=values)


def chosen_search(values: flags.FlagValues, config: ConfigDict | None = None) -> SearchOptions:
    """Without a config it serves as a quick check, before a model is loaded."""
    return search_options(config and config.search, **{n: values[n].value for n in OPTIONS})


def workdirs(values: flags.FlagValues) -> list[str]:
    if not values.workdir:
        raise UserError("Name the trained model's folder, as in --workdir=runs/default.")
    return [path for given in values.workdir for path in split_workdirs(given)]


def split_workdirs(given: str) -> list[str]:
    return [given] if "," not in given or locate(given).exists() else given.split(",")


def settings_help() -> str:
    return (
        "--config.KEY=VALUE runs the trained weights under another setting: model.*, search.*, "
        "data.window, data.paragraphs or plugins. `attnlab train --help` lists them."
    )


def load_model(values: flags.FlagValues, overrides: dict[str, str]) -> "Model":
    paths = workdirs(values)
    from attnlab.model import load
    from attnlab.runs.config import parse_overrides

    return load(
        paths,
        checkpoint=values.checkpoint,
        average=values.average,
        trust_code=values.trust_code,
        batch_size=values.batch_size,
        dtype=values.dtype,
        precision=values.precision,
        without_heads=values.without_heads or (),
        overrides=parse_overrides(overrides),
    )


def reading_settings(values: flags.FlagValues, config: ConfigDict) -> ConfigDict:
    given = {name: values[name].value for name in _READING if values[name].value is not None}
    return override(for_other_files(config.data), given)
