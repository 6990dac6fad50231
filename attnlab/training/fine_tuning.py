"""What a run takes over from the workdir in `train.init_from`."""

import logging

from ml_collections import ConfigDict

from attnlab.config.settings import SETTINGS, SPEED_SETTINGS, flatten, nest
from attnlab.errors import UserError
from attnlab.runs.workdir import Workdir

log = logging.getLogger(__name__)

_TOKENIZER_KEYS = {
    "data.shared_vocab",
    "data.vocab_size",
    *(f"data.{side}tokenizer" for side in ("", "source_", "target_")),
    *(f"data.{side}sentencepiece_model" for side in ("", "source_", "target_")),
}


def _is_inherited(key: str) -> bool:
    is_free = key.endswith(".dropout") or key in SPEED_SETTINGS
    return key in _TOKENIZER_KEYS or (key.startswith("model.") and not is_free)


def inherit_model(config: ConfigDict, parent: Workdir) -> ConfigDict:
    """`config` with the parent's model and tokenizer settings, apart from dropout."""
    parent.require_trained()
    if parent.plugin_copies() and not config.plugins:
        raise UserError(
            f"{parent} needs the code in {', '.join(map(str, parent.plugin_copies()))}. If you "
            f"trust it, list it in --config.plugins."
        )
    # A misspelt key stays, so that it is reported.
    own = {k: v for k, v in flatten(config).items() if not (_is_inherited(k) and k in SETTINGS)}
    inherited = {k: v for k, v in flatten(parent.read_config()).items() if _is_inherited(k)}
    log.info("The tokenizer and all model settings but dropout are those of %s.", parent)
    return nest(own | inherited)
