"""`attnlab align`"""

import json
from collections.abc import Iterator, Mapping

from absl import flags

from attnlab.analysis import alignment
from attnlab.analysis.maps import SentenceAttention, pharaoh, require_attention
from attnlab.commands import chosen
from attnlab.commands.streams import check_output, path_or_standard, write_lines
from attnlab.data.corpora import corpus_files, open_corpus
from attnlab.runtime.progress import Progress
from attnlab.runtime.storage import locate


def run(values: flags.FlagValues, overrides: dict[str, str]) -> None:
    output, gold_file = path_or_standard(values.output), values.gold and locate(values.gold)
    check_output(output, [*corpus_files(values.corpus), *filter(None, [gold_file])])
    model = chosen.model(values, overrides)
    model.kind.require_pairs()
    require_attention(model)
    corpus = open_corpus(values.corpus, chosen.reading(values, model.config), keep_every_row=True)
    pair_count = corpus.check()
    choice = _chosen_fields(values.flag_values_dict())

    def sentences() -> Iterator[SentenceAttention]:
        with Progress("pair", pair_count) as progress:
            for sentence in alignment.attention_on_pairs(model, corpus, values.prefix):
                progress.make_way()
                yield sentence
                progress.update()

    if gold_file:
        gold = alignment.read_gold(gold_file, list(corpus), values.gold_from)
        scores = alignment.choose_and_score(sentences(), gold, choice)
        choice = _chosen_fields(scores)
        print(json.dumps(scores, indent=2) if values.json else _in_words(scores, choice))
    if values.output or not gold_file:
        write = json.dumps if values.json and not gold_file else pharaoh
        write_lines(output, ([write(sentence.alignment(**choice))] for sentence in sentences()))


def _chosen_fields(values: Mapping[str, object]) -> dict[str, int]:
    """Picks the layer, the head and the shift, as far as they are set."""
    return {name: x for name in alignment.Choice._fields if isinstance(x := values[name], int)}


def _in_words(scores: alignment.AlignmentScores, choice: dict[str, int]) -> str:
    as_flags = " ".join(f"--{name}={value}" for name, value in choice.items())
    return (
        f"Chosen on the first {scores['chosen_on']:,} pairs: {as_flags}\n"
        f"On the other {scores['scored_on']:,}: AER {scores['aer']:.1f}%, precision "
        f"{scores['precision']:.1f}%, recall {scores['recall']:.1f}%"
    )
