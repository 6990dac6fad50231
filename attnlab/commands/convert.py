"""`attnlab convert`"""

import json
import logging

from absl import flags

from attnlab.conversion.convert import Conversion
from attnlab.conversion.plan import Plan
from attnlab.conversion.report import table_of, verdict_of
from attnlab.runs.config import parse_overrides
from attnlab.runs.workdir import Workdir
from attnlab.runtime.devices import run_steps_in_turn
from attnlab.studies.tables import as_text

log = logging.getLogger(__name__)


def run(values: flags.FlagValues, overrides: dict[str, str]) -> None:
    run_steps_in_turn()
    plan = Plan.checked(
        Workdir(values.workdir),
        values.mixer,
        values.plugins or (),
        values.text,
        values.tokens,
        values.layers,
        parse_overrides(overrides),
        values.trust_code,
    )
    results = Conversion(plan, output := Workdir(values.output)).run()
    table = table_of(results)
    shown = as_text([table._replace(notes=[verdict_of(results), "", *table.notes])])
    print(json.dumps(results) if values.json else shown, flush=True)
    log.info("Report: %s", output.report)
