"""`attnlab heads`"""

import json
import logging

from absl import flags
from tabulate import tabulate

from attnlab.analysis.heads import Loss, head_scores
from attnlab.commands import chosen
from attnlab.commands.streams import check_output
from attnlab.data.corpora import corpus_files
from attnlab.errors import UserError
from attnlab.evaluation.evaluate import evaluate
from attnlab.kinds.base import evenly_spaced
from attnlab.reports.heads import heads_file
from attnlab.runtime.storage import locate, write_atomically
from attnlab.trained.model import TrainedModel

log = logging.getLogger(__name__)

_FORMATS = (".html", ".png", ".svg", ".pdf")


def run(values: flags.FlagValues, overrides: dict[str, str]) -> None:
    outputs = list(map(locate, values.output or ()))
    for path in outputs:
        if path.suffix.lower() not in _FORMATS:
            raise UserError(f"Cannot write {path}. Its name must end in {', '.join(_FORMATS)}.")
        check_output(path, corpus_files(values.corpus) if values.corpus else ())
    model = chosen.model(values, overrides)
    heads = head_scores(model, _loss(model, values) if values.corpus else None)
    records = heads.records()
    table = tabulate(records, "keys", "plain", floatfmt=".3f", numalign="right", missingval="-")
    print(json.dumps(records, indent=2) if values.json else table, flush=True)
    for path in outputs:
        write_atomically(path, heads_file(heads, path.suffix.lower()[1:]))
        log.info("Wrote %s.", path)


def _loss(model: TrainedModel, values: flags.FlagValues) -> Loss:
    examples = model.kind.read_examples(values.corpus, chosen.reading(values, model.config))
    examples = evenly_spaced(examples, model.config.data, values.items)
    return lambda changed_model: evaluate(changed_model, examples, None).metrics["loss"]
