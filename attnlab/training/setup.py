"""All that comes before the first step: checks, data, and the workdir's files.

Cheap checks come first, and nothing is compiled until all have passed.
"""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator
from pathlib import Path

from ml_collections import ConfigDict

from attnlab.config.resolve import resolve, with_defaults
from attnlab.data.prepare import length_ratio
from attnlab.errors import UserError
from attnlab.evaluation.metrics import make_bleu
from attnlab.models.blueprint import Blueprint
from attnlab.models.build import build_blueprint, plugin_settings
from attnlab.runs.plugins import run_plugin
from attnlab.runs.workdir import Workdir
from attnlab.storage import locate
from attnlab.training.fine_tuning import inherit_model
from attnlab.training.preparing import PreparedData, prepare_data
from attnlab.training.resuming import check_same_plugins, check_same_settings, keep_warmup

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Run:
    config: ConfigDict  # resolved
    workdir: Workdir
    data: PreparedData
    blueprint: Blueprint


@contextlib.contextmanager
def set_up(config: ConfigDict, workdir: Workdir) -> Iterator[Run]:
    """Holds the workdir's lock, and says what is intact if writing fails."""
    workdir.require_ours_or_free()
    try:
        with workdir.locked():
            yield _set_up(config, workdir)
    except BrokenPipeError:
        raise
    except OSError as error:
        steps = workdir.steps()
        intact = f" The checkpoint of step {steps[-1]} is intact." if steps else ""
        raise UserError(
            f"Cannot write to {workdir}: {error.strerror or error}.{intact} Check the free space "
            f"and the permissions, then repeat the command."
        ) from error


def _set_up(config: ConfigDict, workdir: Workdir) -> Run:
    resumes = bool(workdir.steps())
    config, plugins = _checked(with_defaults(config), workdir, resumes)
    if resumes:
        check_same_settings(config, workdir.read_config(), workdir)
        check_same_plugins(plugins, workdir)

    data = prepare_data(config, workdir)
    for warning in data.summary.warnings():
        log.warning("%s", warning)
    if config.search.length_ratio is None:
        margin = config.search.length_margin
        config.search.length_ratio = length_ratio(data.source, data.target, margin)
    if not resumes:
        workdir.write_plugins(plugins)
    workdir.write_config(config)
    return Run(config, workdir, data, build_blueprint(config, *data.vocabulary.sizes))


def _checked(config: ConfigDict, workdir: Workdir, resumes: bool) -> tuple[ConfigDict, list[Path]]:
    if resumes:
        workdir.require_trained()
        config = keep_warmup(config, workdir.read_config())
    if config.train.init_from:
        config = inherit_model(config, workdir if resumes else Workdir(config.train.init_from))

    names = config.plugins if isinstance(config.plugins, list | tuple) else [config.plugins]
    plugins = [locate(str(name)) for name in names]
    config.plugins = tuple(map(str, plugins))
    for plugin in plugins:
        run_plugin(plugin)
    config = resolve(config, plugin_settings(config))
    build_blueprint(config, None, config.data.vocab_size)  # for its checks
    make_bleu(config.data.target_lang)  # likewise
    if not config.data.train:
        raise UserError(
            "This config needs your corpus. Add --config.data.train=SOURCE_FILE,TARGET_FILE or "
            "--config.data.train=PAIRS.tsv."
        )
    return config, plugins
