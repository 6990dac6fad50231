"""What several test files use."""

import functools
import os
import random
import subprocess
import sys
import tarfile
import zlib
from pathlib import Path

import filelock
import numpy as np
import pytest

import attnlab
from attnlab.batch import Batch, fill_rows
from attnlab.config.layers import override
from attnlab.data import corpora
from attnlab.data.corpora import open_corpus
from attnlab.data.tokenizers import SymbolTokenizer
from attnlab.data.vocabulary import Vocabulary
from attnlab.evaluation.metrics import METRICS, Item, Units
from attnlab.inference.compiled import Compiled
from attnlab.model import Model
from attnlab.models.build import build_graph
from attnlab.runs.config import resolve
from attnlab.runs.migrations import read_config, read_params
from attnlab.runs.workdir import Workdir
from attnlab.trained.model import TrainedModel

ROOT = Path(__file__).parents[1]
RELEASES = ROOT / "tests/fixtures/releases"  # an archive of what each release stored


def _unpack_releases():
    """The folder with the contents of all the archives. It is kept from one run to the next."""
    archives = sorted(RELEASES.glob("*.tar.xz"))
    checksum = zlib.crc32(b"".join(archive.read_bytes() for archive in archives))
    folder = ROOT / f".pytest_cache/releases-{checksum:x}"
    with filelock.FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            for archive in archives:
                with tarfile.open(archive) as tar:
                    tar.extractall(folder.with_suffix(".partial"), filter="data")
            folder.with_suffix(".partial").rename(folder)
    return folder


UNPACKED = _unpack_releases()
STORED = UNPACKED / "workdirs/format_1"
# Both reverse lines of the letters a to t, and they share a vocabulary.
TRANSFORMER, LSTM = STORED / "transformer", STORED / "lstm"
# Both write `story`: an LSTM by pieces, and a Transformer by characters.
LSTM_TEXT, TRANSFORMER_TEXT = STORED / "lstm_text", STORED / "transformer_text"
TINY_MODELS = ROOT / "tests/fixtures/tiny_language_models"  # as the hub has them
IMPORTED = STORED.with_name("format_2")  # holds imported_gpt2, imported_llama and imported_t5
NO_ATTENTION = STORED / "no_attention"

TINY = {
    "data.tokenizer": "whitespace",
    "model.features": 16,
    "model.encoder.layers": 1,
    "model.decoder.layers": 1,
    "train.batch_tokens": 64,
    "train.optimizer": "adamw",  # it compiles sooner than the preset's
    "train.learning_rate": 3e-3,
    "train.steps": 6,
    "train.warmup_steps": 2,
    "train.log_every": 1,
    "train.eval_every": 2,
    "train.keep_best": 1,
    "search.beam_size": 1,
}
IMPORTS_ITS_FORMULA = """
import formula
from attnlab.attention import DotScore, register_score


@register_score("mine")
class Mine(DotScore):
    def __call__(self, queries, keys):
        return formula.SCALE * super().__call__(queries, keys)
"""


def settings(**values):
    """Dotted keys from keyword arguments: train__steps is train.steps."""
    return {key.replace("__", "."): value for key, value in values.items()}


def config_of(**values):
    return resolve(override(attnlab.base_config(), settings(**values)))


_default_config = functools.cache(config_of)


def read(corpus, **data):
    return list(open_corpus(str(corpus), override(_default_config().data, data)))


def write_reversals(path, count=60, seed=0, longest=6):
    draw = random.Random(seed)
    rows = [draw.choices("abcdefghij", k=draw.randint(2, longest)) for _ in range(count)]
    path.write_text("".join(f"{' '.join(row)}\t{' '.join(row[::-1])}\n" for row in rows))
    return path


def story(paragraphs, seed=0):
    """Paragraphs in which each animal has its own sound."""
    draw = random.Random(seed)
    sounds = list({"cat": "purrs", "dog": "barks", "cow": "moos", "owl": "hoots"}.items())
    return [
        " ".join(f"The {animal} {sound}." for animal, sound in draw.choices(sounds, k=count))
        for count in draw.choices(range(2, 20), k=paragraphs)
    ]


def _tiny(corpus, values):
    """Without those of TINY that such a run would refuse."""
    own, unread = settings(data__train=str(corpus), **values), ()
    if own.get("train.init_from"):
        unread = ("model.", "data.", "train.optimizer", "train.learning_rate")
    elif own.get("model.encoder.kind") == "none":
        unread = ("model.encoder.layers",)
    return {key: value for key, value in TINY.items() if not key.startswith(unread)} | own


def tiny_config(corpus, **values):
    return attnlab.load_config("transformer", _tiny(corpus, values))


def tiny_flags(corpus, workdir, **values):
    flags = [f"--config.{key}={value}" for key, value in _tiny(corpus, values).items()]
    return ["--config=transformer", f"--workdir={workdir}", *flags]


def start(*arguments, module="attnlab.main", environment=None, **options):
    """A command as a process of its own."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen(
        [sys.executable, "-m", module, *map(str, arguments)],
        env=os.environ | (environment or {}),
        encoding="utf-8",
        **pipes | options,
    )


def finish(process, stdin=None, status=0):
    out, err = process.communicate(stdin, timeout=600)
    assert process.returncode == status, err
    assert "Traceback" not in err, err
    return out, err


def open_documents(corpus, data):
    """Yields each document of a corpus in pieces, as training's reader does."""
    return corpora.read_documents(
        corpus, corpora._document_sources(corpus, data, corpora.TEST_FILES), data
    )


@functools.cache
def model(workdir):
    return attnlab.load(workdir, trust_code=True)


def random_language_model(tokenizer=None, **values):
    """By default on a, b and the space. Its weights are so large that everything matters."""
    sizes = {"model__features": 8, "model__decoder__layers": 2}
    config = config_of(model__encoder__kind="none", **sizes | values)
    tokenizer = tokenizer or SymbolTokenizer("character", "ab ", verbatim=True)
    random = np.random.default_rng(0)
    graph = build_graph(config, None, tokenizer.size)
    params = {n: np.float32(0.4 * random.normal(size=x.shape)) for n, x in graph.shapes.items()}
    vocabulary = Vocabulary(tokenizer, tokenizer)
    return Model(TrainedModel.of(config, vocabulary, Compiled([graph], [params])))


def stored_params(workdir, checkpoint="last", count=1):
    workdir = Workdir(workdir)
    graph = build_graph(resolve(read_config(workdir)), *workdir.read_vocabulary().sizes)
    return read_params(workdir, graph.shapes, checkpoint, count)[1]


def assert_identical(params, others):
    assert params.keys() == others.keys()
    for name in params:
        np.testing.assert_array_equal(params[name], others[name], err_msg=name)


def batch_of(pairs, batch_size=None, width=12):
    """One pair of token lists to a row."""
    sides = ([[pair[side]] for pair in pairs] for side in (0, 1))
    return Batch.of(*(fill_rows(side, batch_size or len(pairs), width) for side in sides))


def softmax(scores):
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def items_of(outputs, references):
    return [Item("", list(own), output) for output, own in zip(outputs, references, strict=True)]


def text_metrics(outputs, references, **units):
    scores, units = {}, Units(**units).for_script([own[0] for own in references])
    for name in ("bleu", "chrf", "sequence_error_rate", "token_error_rate"):
        metric = METRICS[name](units)
        scores[name] = metric.score(metric.counts(items_of(outputs, references)).sum(axis=0))
        scores[f"{name}_signature"] = metric.signature()
    return scores


def require_hub_model(name, *tokenizer_files):
    import huggingface_hub

    try:
        for file in ("config.json", *tokenizer_files, "model.safetensors"):
            huggingface_hub.hf_hub_download(name, file)
    except Exception as error:
        pytest.skip(f"The hub is unreachable: {type(error).__name__}")
