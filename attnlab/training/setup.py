"""All that comes before the first step: checks, data, vocabulary and the workdir's files.

Cheap checks come first, and nothing is compiled or written until all have passed.
"""

import dataclasses
import logging
from pathlib import Path

from ml_collections import ConfigDict

from attnlab.config.resolve import resolve, with_defaults
from attnlab.data.batches import Sequences
from attnlab.data.pairs import Pair
from attnlab.data.prepare import encode_lines, length_ratio, read_splits, tokenize_for_training
from attnlab.data.vocabulary import Vocabulary
from attnlab.evaluation.metrics import make_bleu
from attnlab.models.blueprint import Blueprint
from attnlab.models.build import build_blueprint, plugin_settings
from attnlab.runs.plugins import run_plugin
from attnlab.runs.workdir import Workdir, input_hashes
from attnlab.training.fine_tuning import inherit_model
from attnlab.training.resuming import check_same_inputs, check_same_settings, keep_warmup

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Run:
    config: ConfigDict  # resolved
    workdir: Workdir
    plugins: list[Path]
    splits: dict[str, list[Pair]]
    vocabulary: Vocabulary
    source: Sequences
    target: Sequences
    blueprint: Blueprint
    resumes: bool

    def write(self) -> None:
        if self.resumes:
            self.workdir.write_config(self.config)
        else:
            self.workdir.create(self.config, self.vocabulary, self.splits, self.plugins)


def set_up(config: ConfigDict, workdir: Workdir) -> Run:
    workdir.require_ours_or_free()
    resumes = bool(workdir.steps())
    config = with_defaults(config)
    origin = workdir if resumes else None  # where the vocabulary comes from
    if resumes:
        workdir.require_trained()
        config = keep_warmup(config, workdir.read_config())
    if config.train.init_from:
        origin = origin or Workdir(config.train.init_from)
        config = inherit_model(config, origin)

    names = [config.plugins] if isinstance(config.plugins, str) else config.plugins
    plugins = [Path(name).expanduser() for name in names]
    config.plugins = tuple(plugins)
    for plugin in plugins:
        run_plugin(plugin)
    config = resolve(config, plugin_settings(config))
    build_blueprint(config, None, config.data.vocab_size)  # for its checks
    make_bleu(config.data.target_lang)  # likewise
    if resumes:
        check_same_settings(config, workdir.read_config(), workdir)

    splits = read_splits(config.data)
    if resumes:
        check_same_inputs(input_hashes(splits, plugins), workdir)
    vocabulary = (
        origin.read_vocabulary() if origin else Vocabulary.train(splits["train"], config.data)
    )
    for name in splits.keys() - {"train"}:  # a row that cannot be scored must not wait for the end
        encode_lines(vocabulary.source, [p.source for p in splits[name]], f"In {name}, source")
        encode_lines(vocabulary.target, [p.target for p in splits[name]], f"In {name}, target")
    source, target = tokenize_for_training(splits["train"], vocabulary, config.data.max_length)
    if config.search.length_ratio is None:
        config.search.length_ratio = length_ratio(source, target, config.search.length_margin)

    blueprint = build_blueprint(config, *vocabulary.sizes)
    sizes = " and ".join(f"{size:,}" for size in vocabulary.sizes if size)
    log.info("Vocabulary: %s. Parameters: %s.", sizes, f"{blueprint.parameter_count:,}")
    return Run(config, workdir, plugins, splits, vocabulary, source, target, blueprint, resumes)
