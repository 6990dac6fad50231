"""All that comes before the first step: checks, data, and the workdir's files.

Cheap checks come first, and nothing is compiled until all have passed.
"""

import contextlib
import dataclasses
import errno
import logging
from collections.abc import Iterator

from ml_collections import ConfigDict

from attnlab.config.layers import Origin, flatten, layer, origins, override
from attnlab.data.builtin import is_task
from attnlab.data.prepare import PreparedData, length_ratio
from attnlab.errors import UserError, place_in_plugin
from attnlab.kinds import kind_of
from attnlab.kinds.base import CorpusKind
from attnlab.models.graph import GraphDefinition
from attnlab.runs.config import resolve_stored
from attnlab.runs.migrations import read_config
from attnlab.runs.plugins import run_plugin
from attnlab.runs.workdir import Workdir
from attnlab.runtime import hosts
from attnlab.runtime.devices import total_memory
from attnlab.runtime.storage import locate
from attnlab.training.configuring import configure, with_useful_metric
from attnlab.training.distillation import require_teachers_vocabulary
from attnlab.training.optimizer import CHOICES
from attnlab.training.preparing import open_prepared, prepare_data
from attnlab.training.programs import Programs, SharedWork

log = logging.getLogger(__name__)

_TABLES = "model.transformer.max_positions", "model.convs2s.max_positions"
_WRITE_FAILURES = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


@dataclasses.dataclass(frozen=True)
class Run:
    config: ConfigDict  # resolved
    workdir: Workdir
    data: PreparedData
    kind: CorpusKind
    programs: Programs

    @property
    def graph(self) -> GraphDefinition:
        return self.programs.graph


@contextlib.contextmanager
def set_up(
    config: ConfigDict, workdir: Workdir, shared: SharedWork | None = None, is_checked: bool = False
) -> Iterator[Run]:
    """Sets a run up, and holds the workdir's lock. Host 0 writes the files, and the others read.

    A study has made sure that every setting has an effect, and says so with `is_checked`.
    """
    _require_one_config(config)
    shared = shared or SharedWork()

    def lead() -> Run:
        workdir.require_ours_or_free()
        stack.enter_context(workdir.locked())
        resumed = workdir if workdir.steps() else None
        return _set_up(configure(config, resumed, needs_effect=not is_checked), workdir, shared)

    with _write_errors(workdir), contextlib.ExitStack() as stack:
        run = hosts.on_first(lead, slow=True)
        if run is None:
            workdir.look_again()
        hosts.require_same(
            [workdir.read_stamp(), workdir.steps()],
            f"The hosts see different files in {workdir}. Give a workdir that all of them "
            f"share: one on a network file system, or gs://BUCKET/NAME.",
        )
        yield hosts.together(lambda: run or _follow(workdir, shared))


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


def _set_up(config: ConfigDict, workdir: Workdir, shared: SharedWork) -> Run:
    resumes = bool(workdir.steps())
    data = prepare_data(config, workdir, shared.prepared.get(str(config.data)))
    shared.prepared[str(config.data)] = workdir
    if config.train.teacher:
        require_teachers_vocabulary(config, data.vocabulary)
    if not resumes:
        config = _fitted_to_data(config, data, shared)
    if config.search.length_ratio is None and len(data.source):
        ratio = length_ratio(data.source, data.target, config.search.length_margin)
        config = override(config, {"search.length_ratio": ratio}, Origin.STORED)
    run = _make_run(config.lock(), workdir, data, shared)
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


def _fitted_to_data(config: ConfigDict, data: PreparedData, shared: SharedWork) -> ConfigDict:
    """Gives a new run a metric that can work on its data, and enough learned positions."""
    if is_task(config.data.train) and data.summary.dropped.get("long"):
        raise UserError(
            f"data.max_length={config.data.max_length} would drop the longer examples of "
            f"{config.data.train}. Drop that setting, or give the task a smaller size."
        )
    config = with_useful_metric(config, data.splits["dev"])
    graph = shared.programs_for(config, data.vocabulary.sizes).graph
    if not graph.max_positions:
        return config
    kind = kind_of(config)(config, data.vocabulary, [graph])
    needed = kind.positions_needed(data)
    wider = {key: max(config[key], needed) for key in _TABLES}
    config = override(config, wider, Origin.DEFAULT)
    rows = shared.programs_for(config, data.vocabulary.sizes).graph.max_positions or needed
    if rows < needed:
        given = [key for key in _TABLES if origins(config)[key] == Origin.USER]
        raise UserError(
            f"The model has {rows:,} learned positions, and this run needs {needed:,}. "
            + kind.how_to_shorten
            + "".join(f", or raise {key}" for key in given)
            + "."
        )
    return config


def _make_run(config: ConfigDict, workdir: Workdir, data: PreparedData, shared: SharedWork) -> Run:
    programs = shared.programs_for(config, data.vocabulary.sizes)
    _require_memory(programs.graph)
    _ = programs.frozen  # this refuses a pattern without a match
    kind = kind_of(config)(config, data.vocabulary, [programs.graph])
    if programs.distillation:
        programs.distillation.require_positions(kind.positions_needed(data), kind.how_to_shorten)
    return Run(config, workdir, kind.within_reach(data), kind, programs)


def _require_memory(graph: GraphDefinition) -> None:
    """Each host holds a whole checkpoint: the parameters, and Adam's two moments."""
    needed = 3 * 4 * graph.parameter_count
    if needed > (memory := total_memory()):
        raise UserError(
            f"A checkpoint of {graph.parameter_count:,} parameters takes {needed / 1e9:,.0f} "
            f"GB, and this machine has {memory / 1e9:,.0f} GB. Make the model smaller."
        )


def _follow(workdir: Workdir, shared: SharedWork) -> Run:
    """Sets the run up on a host other than the first, from the files that host 0 has written."""
    for copy in workdir.plugin_copies():  # this host's command names them too
        run_plugin(copy)
    config, data = read_config(workdir), open_prepared(workdir)
    if data is None:
        raise UserError(f"Cannot read the prepared data in {workdir}.")
    return _make_run(resolve_stored(config, CHOICES), workdir, data, shared)


def _require_one_config(config: ConfigDict) -> None:
    first, *others = hosts.gather({key: str(value) for key, value in flatten(config).items()})
    for host, other in enumerate(others, start=1):
        if differing := sorted({key for key, _ in first.items() ^ other.items()}):
            raise UserError(
                f"Hosts 0 and {host} differ in {', '.join(differing)}. Every host must run the "
                f"same command."
            )
