"""`attnlab evaluate`"""

import json

from absl import flags

from attnlab.commands import chosen, cluster
from attnlab.commands.streams import check_output, write_lines
from attnlab.data.corpora import corpus_files
from attnlab.errors import UserError
from attnlab.evaluation.evaluate import evaluate, named_test_set
from attnlab.evaluation.metrics import format_metrics, format_size
from attnlab.reports import curves, figures
from attnlab.runs.workdir import json_line
from attnlab.runtime import hosts
from attnlab.runtime.storage import locate
from attnlab.training.description import short_hash


def run(values: flags.FlagValues, overrides: dict[str, str]) -> None:
    if output := values.output and locate(values.output):
        is_stored = values.corpus in (None, "dev", "test")
        check_output(output, [] if is_stored else corpus_files(values.corpus))
    if plot := values.plot and locate(values.plot):
        figures.figure_format(plot)
    cluster.join(values)

    with hosts.contact_errors():
        model = hosts.together(lambda: chosen.model(values, overrides))
        config, data = model.config, chosen.reading(values, model.config)
        test_set = hosts.together(lambda: named_test_set(model, values.corpus, data))
        options = chosen.search(values, config)
        if plot and not model.kind.for_examples(test_set.examples).has_loss_by_position:
            raise UserError("--plot draws a language model's loss on documents. Drop it.")
        hosts.require_same(
            [model.steps, short_hash(test_set.examples), str(options)],
            "The hosts differ in the checkpoint, the corpus or the search. Every host must run the "
            "same command on the same files; beside a running trainer, name the --checkpoint.",
        )
        evaluation = evaluate(model, test_set.examples, options, verbose=True)
    if not hosts.is_first():
        return

    scores = evaluation.metrics
    if output:
        write_lines(output, iter([list(map(json_line, evaluation.records(config.train.metric)))]))
    if plot:
        figures.write_figure(plot, curves.position_figure(scores["loss_by_position"]))
    if values.json:
        print(json.dumps(test_set.split_entry() | scores))
        return
    heading = [test_set.name, format_size(scores)]
    if "cut_outputs" in scores:  # only a search gives this key
        heading.append(options.describe())
    if steps := scores.get("averaged_steps"):
        heading.append(f"with the mean of the checkpoints {steps}")
    print(", ".join(heading))
    print(format_metrics(scores, config.train.metric, config.data.lexicon))
