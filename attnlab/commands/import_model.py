"""`attnlab import`"""

import logging
from pathlib import Path

from absl import flags

from attnlab.pretrained.importing import import_model

log = logging.getLogger(__name__)


def run(values: flags.FlagValues) -> None:
    name = Path(values.model).resolve().name
    workdir = f"runs/{name}" if values.workdir is None else values.workdir
    count = import_model(values.model, workdir, values.ignore_keys or ())
    log.info("Imported %s parameters into %s.", f"{count:,}", workdir)
