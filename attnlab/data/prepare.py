"""From a config's corpora to splits of text, and from the training split to tokens."""

import logging

import numpy as np
from ml_collections import ConfigDict

from attnlab.config.settings import MAX_TOKENS
from attnlab.data.batches import Sequences
from attnlab.data.corpora import read_corpus
from attnlab.data.pairs import Pair, hold_out
from attnlab.data.tokenizers import Tokenizer
from attnlab.data.vocabulary import Vocabulary
from attnlab.errors import UserError

log = logging.getLogger(__name__)


def read_splits(data: ConfigDict) -> dict[str, list[Pair]]:
    """Has "train", without its blank pairs, and "dev"; and "test" if there is one."""
    if not data.train:
        raise UserError(
            "This config needs your corpus. Add --config.data.train=SOURCE_FILE,TARGET_FILE or "
            "--config.data.train=PAIRS.tsv."
        )
    splits = {n: read_corpus(data[n], data) for n in ("train", "dev", "test") if data[n]}
    train = [pair for pair in splits["train"] if pair.source and pair.target]
    if dropped := len(splits["train"]) - len(train):
        log.warning("Dropped %d training pairs with a blank side.", dropped)

    count = min(data.hold_out, max(len({pair.source for pair in train}) // 10, 1))
    for name in ("dev", "test") if data.hold_out_test else ("dev",):
        if name not in splits:
            train, splits[name] = hold_out(train, count)
            log.info("Held out %d pairs of train as %s.", len(splits[name]), name)
    if not train:
        raise UserError(f"{data.train} has too few complete pairs: none is left to train on.")
    splits["train"] = train
    log.info("Pairs: %s.", ", ".join(f"{len(pairs):,} {name}" for name, pairs in splits.items()))
    log.info("The first pair: %r -> %r", train[0].source[:200], train[0].target[:200])
    return splits


def tokenize_for_training(
    pairs: list[Pair], vocabulary: Vocabulary, max_length: int
) -> tuple[Sequences, Sequences]:
    encoded = [(vocabulary.source.encode(s), vocabulary.target.encode(t)) for s, t in pairs]
    kept = [pair for pair in encoded if max(map(len, pair)) <= max_length]
    if not kept:
        raise UserError(f"Every pair is longer than data.max_length={max_length} tokens. Raise it.")
    if dropped := len(pairs) - len(kept):
        log.warning("Dropped %d training pairs over data.max_length=%d.", dropped, max_length)
    return Sequences.of([source for source, _ in kept]), Sequences.of([t for _, t in kept])


def encode_lines(
    tokenizer: Tokenizer, lines: list[str], name: str = "Line", first: int = 1
) -> list[list[int]]:
    """Tokens for a trained model. Nothing is cut or dropped: what cannot be run is refused."""
    encoded = [tokenizer.encode(line) for line in lines]
    for number, ids in enumerate(encoded, start=first):
        if len(ids) > MAX_TOKENS:
            raise UserError(
                f"{name} {number} has {len(ids):,} tokens, and the limit is {MAX_TOKENS:,}. "
                f"Split it into sentences."
            )
    return encoded


def length_ratio(source: Sequences, target: Sequences, margin: int) -> float:
    """A ratio for which ratio x source + margin leaves room for nearly every training target."""
    needed = np.quantile((target.lengths - margin) / source.lengths, 0.999)
    return round(max(1.2 * float(needed), 1.5), 2)
