"""`attnlab export`"""

import logging

from absl import flags

from attnlab.commands import chosen
from attnlab.errors import UserError
from attnlab.pretrained.exporting import export_model

log = logging.getLogger(__name__)


def run(values: flags.FlagValues, overrides: dict[str, str]) -> None:
    if values.without_heads or values.dtype != "float32":
        raise UserError("The weights are exported as they are. Drop --without_heads and --dtype.")
    model_type = export_model(chosen.model(values, overrides), values.output)
    log.info("Wrote a model of type %s to %s.", model_type, values.output)
