"""Writes an imported or fine-tuned GPT-2, Llama or T5 as a folder that transformers loads."""

import logging

from absl import flags

from attnlab.commands import shared_flags
from attnlab.commands.shared_flags import settings_help as settings_help
from attnlab.errors import UserError

log = logging.getLogger(__name__)


def define_flags(values: flags.FlagValues) -> None:
    shared_flags.define_model_flags(values)
    flags.DEFINE_string("output", None, "A new folder.", values)


def run(values: flags.FlagValues, overrides: dict[str, str]) -> None:
    if not values.output:
        raise UserError("Name the folder to write, as in --output=exported.")
    if values.without_heads or values.dtype != "float32":
        raise UserError("The weights are exported as they are. Drop --without_heads and --dtype.")
    model = shared_flags.load_model(values, overrides)

    from attnlab.pretrained.exporting import export_model

    log.info("Wrote a model of type %s to %s.", export_model(model, values.output), values.output)
