"""Prints BLEU, chrF, error rates and perplexity, or a language model's bits per byte."""

import hashlib
import json
import logging

from absl import flags

from attnlab.commands import cluster, shared_flags
from attnlab.commands.shared_flags import settings_help as settings_help
from attnlab.commands.streams import check_output, write_lines
from attnlab.data.corpora import corpus_files
from attnlab.errors import UserError
from attnlab.runs.workdir import Workdir, json_line
from attnlab.runtime.storage import locate

log = logging.getLogger(__name__)


def define_flags(values: flags.FlagValues) -> None:
    shared_flags.define_model_flags(values, precision="highest")
    shared_flags.define_reading_flags(values)
    own = " Or dev or test for the run's own; by default its test set."
    own += " s.en,r1.fr,r2.fr has two references."
    flags.DEFINE_string("corpus", None, shared_flags.CORPUS_HELP + own, values)
    flags.DEFINE_bool("json", False, "Print one JSON object.", values)
    items = "A .jsonl file for each item's source, reference, output and score."
    flags.DEFINE_string("output", None, items, values)
    plot = "For a language model: a .png, .svg or .pdf file for the loss by position."
    flags.DEFINE_string("plot", None, plot, values)
    shared_flags.define_search_flags(values)
    cluster.define_flags(values)


def run(values: flags.FlagValues, overrides: dict[str, str]) -> None:
    shared_flags.chosen_search(values)
    shared_flags.workdirs(values)
    output, is_stored = (
        values.output and locate(values.output),
        values.corpus in (None, "dev", "test"),
    )
    if output:
        check_output(output, [] if is_stored else corpus_files(values.corpus))
    if values.plot:
        from attnlab.reports import curves, figures  # slow to import

        figures.figure_format(plot := locate(values.plot))
    cluster.join(values)

    from attnlab.evaluation.evaluate import evaluate, named_examples, stored_split
    from attnlab.evaluation.metrics import format_metrics, format_size
    from attnlab.runtime import hosts

    with hosts.contact_errors():
        model = hosts.together(lambda: shared_flags.load_model(values, overrides))
        config, workdir = model.config, Workdir(shared_flags.workdirs(values)[0])
        data = shared_flags.reading_settings(values, config)
        name, examples = hosts.together(
            lambda: named_examples(values.corpus, config, workdir, data)
        )
        options = shared_flags.chosen_search(values, config)
        if values.plot and (examples[0].source or not config.data.running_text):
            raise UserError("--plot draws a language model's loss on documents. Drop it.")
        hosts.require_same(
            [model.steps, hashlib.sha256(json.dumps(examples).encode()).hexdigest(), str(options)],
            "The hosts differ in the checkpoint, the corpus or the search. Every host must run the "
            "same command on the same files; beside a running trainer, name the --checkpoint.",
        )
        evaluation = evaluate(model, examples, options, verbose=True)
    if not hosts.is_first():
        return
    if output:
        write_lines(output, iter([list(map(json_line, evaluation.records(config.train.metric)))]))
    scores = evaluation.metrics
    if values.plot:
        figures.write_figure(plot, curves.position_figure(scores["loss_by_position"]))
    if values.json:
        print(json.dumps(stored_split(name) | scores))
    else:
        search = f", {options.describe()}" * ("chrf" in scores)
        steps = scores.get("averaged_steps")
        averaged = f", with the mean of the checkpoints {steps}" if steps else ""
        print(f"{name}, {format_size(scores)}{search}{averaged}")
        print(format_metrics(scores, config.train.metric, config.data.lexicon))
