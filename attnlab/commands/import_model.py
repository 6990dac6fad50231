"""Makes a workdir of a pretrained T5, GPT-2 or Llama model."""

import logging
from pathlib import Path

from absl import flags

from attnlab.errors import UserError

log = logging.getLogger(__name__)


def define_flags(values: flags.FlagValues) -> None:
    origin = "A name on the Hugging Face hub, such as openai-community/gpt2, or a folder."
    flags.DEFINE_string("model", None, origin, values)
    flags.DEFINE_string(
        "workdir", None, "The new run's folder. By default runs/MODEL_NAME.", values
    )
    ignored = "Keys of the model's configs to import it without, where the import refuses them."
    flags.DEFINE_list("ignore_keys", None, ignored, values)


def run(values: flags.FlagValues) -> None:
    if not values.model:
        raise UserError("Name the model, as in --model=google-t5/t5-small or --model=FOLDER.")
    name = Path(values.model).resolve().name
    workdir = f"runs/{name}" if values.workdir is None else values.workdir

    from attnlab.pretrained.importing import import_model

    count = import_model(values.model, workdir, values.ignore_keys or ())
    log.info("Imported %s parameters into %s.", f"{count:,}", workdir)
