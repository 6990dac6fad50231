"""All that comes before the first step: checks, data, and the workdir's files.

Cheap checks come first, and nothing is compiled until all have passed.
"""

import contextlib
import dataclasses
import errno
import logging
from collections.abc import Iterator

import numpy as np
import optax
from ml_collections import ConfigDict

from attnlab.config.layers import Origin, flatten, layer, origins, override
from attnlab.data.builtin import is_task
from attnlab.data.prepare import length_ratio
from attnlab.errors import UserError, place_in_plugin
from attnlab.models.build import build_graph
from attnlab.models.graph import GraphDefinition
from attnlab.runs.config import parts_of, program_key, resolve_stored
from attnlab.runs.migrations import read_config
from attnlab.runs.plugins import run_plugin
from attnlab.runs.workdir import Workdir
from attnlab.runtime import hosts
from attnlab.runtime.compilation_cache import reused
from attnlab.runtime.devices import total_memory
from attnlab.runtime.storage import locate
from attnlab.training.configuring import configure, with_useful_metric
from attnlab.training.optimizer import CHOICES, make_optimizer
from attnlab.training.preparing import PreparedData, open_prepared, prepare_data, within_reach

log = logging.getLogger(__name__)

_TABLES = "model.transformer.max_positions", "model.convs2s.max_positions"
_WRITE_FAILURES = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


@dataclasses.dataclass(frozen=True)
class Run:
    config: ConfigDict  # resolved
    workdir: Workdir
    data: PreparedData
    graph: GraphDefinition
    optimizer: optax.GradientTransformation


@contextlib.contextmanager
def set_up(config: ConfigDict, workdir: Workdir) -> Iterator[Run]:
    """Holds the workdir's lock. The first host prepares the workdir, and the others read it."""
    _require_one_config(config)

    def lead() -> Run:
        workdir.require_ours_or_free()
        stack.enter_context(workdir.locked())
        return _set_up(config, workdir)

    with _write_errors(workdir), contextlib.ExitStack() as stack:
        run = hosts.on_first(lead, slow=True)
        if run is None:
            workdir.look_again()
        hosts.require_same(
            [workdir.read_stamp(), workdir.steps()],
            f"The hosts see different files in {workdir}. Give a workdir that all of them "
            f"share: one on a network file system, or gs://BUCKET/NAME.",
        )
        yield hosts.together(lambda: run or _follow(workdir))


@contextlib.contextmanager
def _write_errors(workdir: Workdir) -> Iterator[None]:
    """Says what is intact if writing to the workdir fails. Other errors pass as they are."""
    try:
        yield
    except OSError as error:
        ours, theirs = f"{workdir.path}/", f"{error.filename}/"
        is_here = theirs.startswith(ours) or ours.startswith(theirs)
        is_full = error.filename is None and error.errno in _WRITE_FAILURES
        if place_in_plugin(error) or not (is_here or is_full):
            raise
        steps = workdir.steps()
        intact = f" The checkpoint of step {steps[-1]} is intact." if steps else ""
        raise UserError(
            f"Cannot write to {workdir}: {error.strerror or error}.{intact} Check the free space "
            f"and the permissions, then repeat the command."
        ) from error


def _set_up(given: ConfigDict, workdir: Workdir) -> Run:
    resumes = bool(workdir.steps())
    config = configure(given, workdir if resumes else None)
    data = prepare_data(config, workdir)
    if not resumes:
        config = _fitted_to_data(config, data)
    if config.search.length_ratio is None and len(data.source):
        ratio = length_ratio(data.source, data.target, config.search.length_margin)
        config = override(config, {"search.length_ratio": ratio}, Origin.STORED)
    run = _make_run(config.lock(), workdir, data)
    remedy = "Raise data.vocab_size, or use another tokenizer."
    if parent := config.train.init_from:
        remedy = (
            f"The parent run, {parent}, fixes it. For new symbols, train without train.init_from."
        )
    elif config.data.source_sentencepiece_model or config.data.target_sentencepiece_model:
        remedy = "Your SentencePiece model fixes it. Train one on this corpus instead."
    for warning in run.data.summary.warnings(remedy):
        log.warning("%s", warning)
    if not resumes:
        workdir.write_plugins([locate(name) for name in config.plugins])
    workdir.write_config(config, layer(read_config(workdir)) if resumes else ())
    return run


def _fitted_to_data(config: ConfigDict, data: PreparedData) -> ConfigDict:
    """A new run's, with a metric that can work and enough learned positions."""
    if is_task(config.data.train) and data.summary.dropped.get("long"):
        raise UserError(
            f"data.max_length={config.data.max_length} would drop the longer examples of "
            f"{config.data.train}. Drop that setting, or give the task a smaller size."
        )
    config = with_useful_metric(config, data.splits["dev"])
    graph = build_graph(config, *data.vocabulary.sizes)
    if not graph.max_positions:
        return config
    needed = _longest(config, data, graph.reads_source_first)
    wider = {key: max(config[key], needed) for key in _TABLES}
    config = override(config, wider, Origin.DEFAULT)
    if (rows := build_graph(config, *data.vocabulary.sizes).max_positions or needed) < needed:
        shorter = "Lower data.window" if config.data.running_text else "Shorten the pairs"
        given = [key for key in _TABLES if origins(config)[key] == Origin.USER]
        raise UserError(
            f"The model has {rows:,} learned positions, and this run needs {needed:,}. {shorter}"
            + "".join(f", or raise {key}" for key in given)
            + "."
        )
    return config


def _longest(config: ConfigDict, data: PreparedData, joined: bool) -> int:
    """The most positions that the model reads at once, in any split."""
    if config.data.running_text:
        return config.data.window
    lengths = [np.stack([data.source.lengths, data.target.lengths], axis=1)]
    source, target = data.vocabulary.source, data.vocabulary.target
    for pairs in data.splits.values():
        lengths.append(np.array([[len(source.encode(s)), len(target.encode(t))] for s, t in pairs]))
    return int(max((own.sum(axis=1) if joined else own).max() for own in lengths))


def _make_run(config: ConfigDict, workdir: Workdir, data: PreparedData) -> Run:
    graph = build_graph(config, *data.vocabulary.sizes)
    _require_memory(graph)
    data = within_reach(data, config.data.window, graph)
    return Run(config, workdir, data, graph, build_optimizer(config, graph))


def build_optimizer(config: ConfigDict, graph: GraphDefinition) -> optax.GradientTransformation:
    (construct,) = parts_of(config, CHOICES).constructors("train.optimizer", config)
    key = "optimizer", graph, program_key(config, CHOICES)
    return reused(key, lambda: make_optimizer(config.train, construct, graph.matrices))


def _require_memory(graph: GraphDefinition) -> None:
    """Each host holds a whole checkpoint: the parameters, and Adam's two moments."""
    needed = 3 * 4 * graph.parameter_count
    if needed > (memory := total_memory()):
        raise UserError(
            f"A checkpoint of {graph.parameter_count:,} parameters takes {needed / 1e9:,.0f} "
            f"GB, and this machine has {memory / 1e9:,.0f} GB. Make the model smaller."
        )


def _follow(workdir: Workdir) -> Run:
    for copy in workdir.plugin_copies():  # this host's command names them too
        run_plugin(copy)
    config, data = read_config(workdir), open_prepared(workdir)
    if data is None:
        raise UserError(f"Cannot read the prepared data in {workdir}.")
    return _make_run(resolve_stored(config, CHOICES), workdir, data)


def _require_one_config(config: ConfigDict) -> None:
    first, *others = hosts.gather({key: str(value) for key, value in flatten(config).items()})
    for host, other in enumerate(others, start=1):
        if differing := sorted({key for key, _ in first.items() ^ other.items()}):
            raise UserError(
                f"Hosts 0 and {host} differ in {', '.join(differing)}. Every host must run the "
                f"same command."
            )
