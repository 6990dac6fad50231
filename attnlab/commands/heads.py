"""Tells what each head does: its pattern, and with a corpus how much the loss rises without it."""

import json
import logging
from collections.abc import Callable
from typing import Any

from absl import flags

from attnlab.commands import shared_flags
from attnlab.commands.shared_flags import settings_help as settings_help
from attnlab.commands.streams import check_output
from attnlab.data.corpora import corpus_files
from attnlab.errors import UserError
from attnlab.runtime.storage import locate, write_atomically

log = logging.getLogger(__name__)

_FORMATS = (".html", ".png", ".svg", ".pdf")


def define_flags(values: flags.FlagValues) -> None:
    shared_flags.define_model_flags(values, precision="highest")
    shared_flags.define_reading_flags(values)
    flags.DEFINE_string("corpus", None, f"For the loss. {shared_flags.CORPUS_HELP}", values)
    items = "Take only so many of its pairs or sections, evenly spaced. Each head costs a pass."
    flags.DEFINE_integer("items", None, items, 1, None, values)
    files = (
        "The heat map as .png, .svg or .pdf, or as .html with the viewer. Repeat it for several."
    )
    flags.DEFINE_multi_string("output", None, files, values)
    flags.DEFINE_bool("json", False, "Print a JSON list, with an object for each head.", values)


def run(values: flags.FlagValues, overrides: dict[str, str]) -> None:
    outputs = list(map(locate, values.output or ()))
    for path in outputs:
        if path.suffix.lower() not in _FORMATS:
            raise UserError(f"Cannot write {path}. Its name must end in {', '.join(_FORMATS)}.")
        check_output(path, corpus_files(values.corpus) if values.corpus else ())
    model = shared_flags.load_model(values, overrides)

    from attnlab.analysis.heads import head_scores

    found = head_scores(model, _loss(model, values) if values.corpus else None)
    records = found.records()
    print(json.dumps(records, indent=2) if values.json else _table(records), flush=True)
    for path in outputs:
        from attnlab.reports.heads import heads_file  # slow to import

        write_atomically(path, heads_file(found, path.suffix.lower()[1:]))
        log.info("Wrote %s.", path)


def _loss(model: Any, values: flags.FlagValues) -> Callable[[Any], float]:
    from attnlab.evaluation.evaluate import evaluate, evenly_spaced, read_examples

    examples = read_examples(values.corpus, shared_flags.reading_settings(values, model.config))
    examples = evenly_spaced(examples, model.config.data, values.items)
    return lambda own: evaluate(own, examples, None).metrics["loss"]


def _table(records: list[dict[str, Any]]) -> str:
    from tabulate import tabulate  # slow to import

    return tabulate(records, "keys", "plain", floatfmt=".3f", numalign="right", missingval="-")
