"""Writes word alignments for given pairs, or finds the attention that aligns best."""

import contextlib
import json
from collections.abc import Iterable, Iterator
from typing import Any

from absl import flags

from attnlab.commands import shared_flags
from attnlab.commands.shared_flags import settings_help as settings_help
from attnlab.commands.streams import check_output, path_or_standard, write_lines
from attnlab.data.corpora import corpus_files, open_corpus
from attnlab.errors import UserError
from attnlab.runtime.progress import Progress
from attnlab.runtime.storage import locate


def define_flags(values: flags.FlagValues) -> None:
    shared_flags.define_model_flags(values)
    shared_flags.define_reading_flags(values)
    flags.DEFINE_string("corpus", None, "Pairs: a.de,a.en, a table, or a corpus's name.", values)
    prefix = "Words that the model reads before each source, such as T5's task. None is aligned."
    flags.DEFINE_string("prefix", "", prefix, values)
    gold = "Gold links, a line for each pair. Half of them choose what to read, and half score it."
    flags.DEFINE_string("gold", None, gold, values)
    first = "The first word's number in the gold links. By default it is found out."
    flags.DEFINE_integer("gold_from", None, first, 0, 1, values)
    layer = "From 0. By default the last; of 3 or more, the one before."
    flags.DEFINE_integer("layer", None, layer, 0, None, values)
    head = "From 0. By default the mean of the layer's heads."
    flags.DEFINE_integer("head", None, head, 0, None, values)
    shift = "0, the default, reads the step that writes a target token; 1 the step that reads it."
    flags.DEFINE_integer("shift", None, shift, 0, 1, values)
    written = "For the alignments. By default standard output, or with --gold nowhere."
    flags.DEFINE_string("output", None, written, values)
    flags.DEFINE_bool("json", False, "The scores as JSON, or each pair's links as a list.", values)


def run(values: flags.FlagValues, overrides: dict[str, str]) -> None:
    if not values.corpus:
        raise UserError("Name the pairs to align, as in --corpus=a.de,a.en or --corpus=pairs.tsv.")
    output, gold_file = path_or_standard(values.output), values.gold and locate(values.gold)
    check_output(output, [*corpus_files(values.corpus), *filter(None, [gold_file])])
    model = shared_flags.load_model(values, overrides)
    model.require_pairs()

    from attnlab.analysis import alignment, maps

    maps.require_attention(model)
    data = shared_flags.reading_settings(values, model.config)
    corpus = open_corpus(values.corpus, data, keep_every_row=True)
    total = corpus.check()
    given: dict[str, Any] = {
        n: values[n].value for n in alignment.Choice._fields if values[n].value is not None
    }

    def sentences() -> Iterator[Any]:
        return _counted(alignment.attention_on_pairs(model, corpus, values.prefix), total)

    if gold_file:
        gold = alignment.read_gold(gold_file, list(corpus), values.gold_from)
        found = alignment.choose_and_score(sentences(), gold, given)
        given = {n: found[n] for n in alignment.Choice._fields if found[n] is not None}
        print(json.dumps(found, indent=2) if values.json else _in_words(found, given))
    if values.output or not gold_file:
        each = (sentence.alignment(**given) for sentence in sentences())
        write = json.dumps if values.json and not gold_file else maps.pharaoh
        write_lines(output, ([write(links)] for links in each))


def _counted(sentences: Iterable[Any], total: int | None) -> Iterator[Any]:
    with contextlib.closing(Progress("pair", total)) as progress:
        for sentence in sentences:
            progress.clear()
            yield sentence
            progress.advance()


def _in_words(found: dict[str, Any], chosen: dict[str, int]) -> str:
    own = " ".join(f"--{name}={value}" for name, value in chosen.items())
    return (
        f"Chosen on the first {found['chosen_on']:,} pairs: {own}\n"
        f"On the other {found['scored_on']:,}: AER {found['aer']:.1f}%, precision "
        f"{found['precision']:.1f}%, recall {found['recall']:.1f}%"
    )
