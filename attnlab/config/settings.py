"""The settings that belong to no single part. `parts` explains how a part declares its settings."""

import builtins
import dataclasses
from collections.abc import Callable
from typing import Any

from ml_collections import ConfigDict

SettingValue = Any  # a number, a bool, a text, a tuple or None, as the setting's `kind` says


@dataclasses.dataclass(frozen=True)
class Setting:
    """All that is known of one config key. Checks, help and the reference are derived from it."""

    default: SettingValue
    meaning: str
    type: builtins.type | None = None  # needed where the default is None
    choices: tuple[str, ...] = ()
    at_least: float | None = None
    at_most: float | None = None
    below: float | None = None
    leader: str = ""  # the key whose value fills in None
    follows: Callable[[ConfigDict], object] | None = None  # or a function that fills in None
    # The condition under which it has an effect: as a test of the config, and in words.
    needs: tuple[Callable[[ConfigDict], object], str] | None = None
    listed: bool = False  # it holds names with commas between them; Python may give a list
    flat: bool = False  # a part's setting stands beside the key that chooses the part
    corpus: str | None = None  # "pairs" or "text", if only that kind of corpus reads it
    resumable: bool = False  # it may change when a run is resumed
    tokenizer: bool = False  # it describes the tokenizer, which fine-tuning cannot change
    context: bool = False  # fine-tuning takes it over, as it does the model's settings
    changes_tokens: bool = True  # if this data setting changes, the corpus is prepared again
    changes_result: bool = True  # if it changes, a study trains the run again

    @property
    def kind(self) -> builtins.type:
        return self.type or type(self.default)

    @property
    def inherited(self) -> bool:
        return self.tokenizer or self.context

    @property
    def is_derived(self) -> bool:
        return bool(self.leader or self.follows)

    def derive(self, config: ConfigDict) -> object:
        return self.follows(config) if self.follows else config[self.leader]

    def describe(self) -> str:
        return f"{self.meaning} One of {', '.join(self.choices)}." if self.choices else self.meaning


def _count(default: int | None, meaning: str, **more: Any) -> Setting:
    return Setting(default, meaning, int, **{"at_least": 1, **more})


def _rate(default: float, meaning: str) -> Setting:
    return Setting(default, meaning, at_least=0, below=1)


def _choice(meaning: str, *choices: str, **more: Any) -> Setting:
    return Setting(choices[0], meaning, choices=choices, **more)


def _mixers(half: str) -> Setting:
    meaning = f"A Transformer {half}'s mixers, separated by commas. They repeat over the layers."
    return Setting("attention", meaning, listed=True)


def _width(meaning: str) -> Setting:
    return _count(None, f"{meaning} Follows model.features.", leader="model.features")


def _side_tokenizer(side: str) -> Setting:
    meaning = f"The {side} side's tokenizer. Follows data.tokenizer."
    return Setting(
        None, meaning, str, TOKENIZERS, leader="data.tokenizer", tokenizer=True, needs=_IS_OWN
    )


def _side_model(side: str) -> Setting:
    meaning = f"The {side} side's SentencePiece file. Follows data.sentencepiece_model."
    return Setting(
        None,
        meaning,
        str,
        leader="data.sentencepiece_model",
        tokenizer=True,
        resumable=True,
        needs=_IS_OWN,
    )


def _sides_are_alike(config: ConfigDict) -> bool:
    keys = ("tokenizer", "sentencepiece_model")
    return all(config.data[f"source_{key}"] == config.data[f"target_{key}"] for key in keys)


def _sister_split(split: str) -> Callable[[ConfigDict], str]:
    def follow(config: ConfigDict) -> str:
        name, _, train_split = config.data.train.partition(":")
        if train_split != "train":
            return ""
        return f"{name}:{_MULTI30K[split] if name == 'multi30k' else split}"

    return follow


def corpus_kind(config: ConfigDict) -> str:
    """Names the kind of corpus, as in `Setting.corpus`. `kinds.kind_of` gives its behaviour."""
    return "text" if config.data.running_text else "pairs"


def _holds_out(config: ConfigDict) -> bool:
    return not config.data.dev or (config.data.hold_out_test and not config.data.test)


def _learns_tokenizer(config: ConfigDict) -> bool:
    data = config.data
    has_both = data.source_sentencepiece_model and data.target_sentencepiece_model
    return not (has_both or data.pretrained_tokenizer)


_HOLDS_OUT = _holds_out, "a split that is held out from train, as with data.dev=''"
_IS_OWN = (lambda c: not c.data.pretrained_tokenizer), "a run without data.pretrained_tokenizer"
_LEARNS = _learns_tokenizer, "a tokenizer that this run trains"
_HAS_NO_TEACHER = (lambda c: not c.train.teacher), "a run without train.teacher"
_MULTI30K = {"dev": "val", "test": "test_2016_flickr"}
_FAMILIES = "rnn, gru, lstm, transformer, convs2s, bytenet, neural_gpu or a plugin's"
TOKENIZERS = ("sentencepiece", "character", "whitespace")
MAX_TOKENS = 65_535  # the longest line, since prepared data holds a length in 16 bits
MAX_BEAM = 100
MAX_VOCAB = 1_000_000
MAX_LAYERS = 512
PRECISIONS = ("default", "high", "highest")

_READING: dict[str, Any] = {"resumable": True}  # files may be saved anew: their text is compared
_LOCATION: dict[str, Any] = {"resumable": True, "changes_tokens": False}
_BOOKKEEPING: dict[str, Any] = {"resumable": True, "changes_result": False}

SETTINGS: dict[str, Setting] = {
    "seed": Setting(0, "Seeds the weights, dropout and data order.", at_least=0, below=2**32),
    "plugins": Setting((), "Python files that register parts of your own.", resumable=True),
    # Data
    "data.train": Setting(
        "", "The corpus: a.de,a.en, pairs.tsv, cmudict:train, book.txt, ...", **_LOCATION
    ),
    "data.dev": Setting(
        None,
        "The corpus that chooses the best checkpoint. None: NAME:dev for NAME:train. If it is "
        "empty, it is held out from train.",
        str,
        follows=_sister_split("dev"),
        **_LOCATION,
    ),
    "data.test": Setting(
        None,
        "The corpus that is scored at the end. None: NAME:test for NAME:train. It may be empty.",
        str,
        follows=_sister_split("test"),
        **_LOCATION,
    ),
    "data.running_text": Setting(
        None,
        "The corpus holds documents, not pairs. None: found out from data.train and the model.",
        bool,
        follows=lambda c: c.model.encoder.kind == "none",
        changes_tokens=False,
    ),
    "data.paragraphs": Setting(
        False,
        "Read books: drop Gutenberg's licence, join wrapped lines, and tidy the spaces.",
        corpus="text",
        context=True,
    ),
    "data.leave_out": Setting(
        (), "More test corpora whose text must not be trained on.", **_BOOKKEEPING
    ),
    "data.keep_overlap": Setting(
        False, "Also train on text that a dev or test set has.", changes_result=False
    ),
    "data.legacy_reading": Setting(
        False,
        "Set in a run that an earlier release began, so that it resumes on the same text.",
        changes_result=False,
    ),
    "data.hold_out": _count(
        1000,
        "How many sources a held-out split gets, up to a tenth of train.",
        corpus="pairs",
        needs=_HOLDS_OUT,
    ),
    "data.hold_out_share": Setting(
        None,
        "The share of a text in a held-out split. None: 0.05, up to a million characters.",
        float,
        follows=lambda c: 0.05 if c.data.paragraphs else None,
        at_least=0,
        below=0.5,
        corpus="text",
        needs=_HOLDS_OUT,
    ),
    "data.hold_out_test": Setting(False, "Hold out a test set too, if data.test is empty."),
    "data.source_lang": Setting("", "The source's language code. It picks a table's column."),
    "data.target_lang": Setting(
        "", "The target's language code. It picks a column and BLEU's tokenizer."
    ),
    "data.source_column": Setting(
        "", "A table's source column, by header or number from 1. 1,3 joins two.", **_READING
    ),
    "data.target_column": Setting(
        "",
        "A table's target column. For documents it is the column to read, by default text.",
        **_READING,
    ),
    "data.separator": Setting(
        "", "The text between a table's columns, if that is not a tab or |||.", **_READING
    ),
    "data.sheet": Setting("", "The sheet to read, in a workbook that has several.", **_READING),
    "data.encoding": Setting(
        "utf-8", "The encoding of files that are not UTF-8 and have no byte-order mark.", **_READING
    ),
    "data.tfds_dir": Setting(
        "",
        "TFDS's folder. By default it is $TFDS_DATA_DIR or ~/tensorflow_datasets.",
        **_LOCATION | _BOOKKEEPING,
    ),
    "data.download_dir": Setting(
        "",
        "A folder, or a mirror's address, with Multi30k's .gz files.",
        **_LOCATION | _BOOKKEEPING,
    ),
    "data.lexicon": Setting(
        False,
        "Score rows that share a source as one item, with several right answers.",
        corpus="pairs",
    ),
    "data.tokenized": Setting(
        False, "The text is tokenised already, so BLEU splits it no further.", corpus="pairs"
    ),
    "data.tokenizer": _choice(
        "How text becomes tokens. SentencePiece uses BPE.",
        *TOKENIZERS,
        tokenizer=True,
        needs=_IS_OWN,
    ),
    "data.source_tokenizer": _side_tokenizer("source"),
    "data.target_tokenizer": _side_tokenizer("target"),
    "data.sentencepiece_model": Setting(
        "",
        "Your own .model file, instead of training one.",
        tokenizer=True,
        needs=_IS_OWN,
        **_READING,
    ),
    "data.source_sentencepiece_model": _side_model("source"),
    "data.target_sentencepiece_model": _side_model("target"),
    "data.pretrained_tokenizer": Setting(
        "",
        "A hub model's name, or a tokenizer.json, whose vocabulary a new model takes.",
        tokenizer=True,
        **_READING,
    ),
    "data.tokenizer_sample": _count(
        200_000,
        "A tokenizer learns from at most this many pairs, or parts of documents.",
        at_least=100,
        tokenizer=True,
        needs=_LEARNS,
    ),
    "data.shared_vocab": Setting(
        None,
        "One vocabulary and embedding for both sides. True if their tokenizers are alike.",
        bool,
        follows=_sides_are_alike,
        tokenizer=True,
    ),
    "data.vocab_size": _count(
        8000,
        "The most tokens in a vocabulary. A small corpus gets fewer.",
        at_least=8,
        at_most=MAX_VOCAB,
        tokenizer=True,
        needs=_LEARNS,
    ),
    "data.max_length": _count(
        None,
        "Training drops pairs with more tokens on a side. None: 256, or all of a generated task.",
        follows=lambda c: 256,
        context=True,
        at_least=2,
        at_most=MAX_TOKENS,
        corpus="pairs",
    ),
    "data.window": _count(
        64,
        "A language model's context length: the most tokens that it reads at once.",
        at_least=4,
        at_most=MAX_TOKENS,
        corpus="text",
        context=True,
        changes_tokens=False,
    ),
    # Model
    "model.features": _count(128, "The width of the model."),
    "model.embedding_features": _width("The width of the embeddings."),
    "model.tie_output": Setting(True, "Use the target embedding as the output layer."),
    "model.scale_embeddings": Setting(True, "Multiply embeddings by the root of their width."),
    "model.scale_output": Setting(
        False, "Divide the output layer's input by that root, as T5 does."
    ),
    "model.hide_special_tokens": Setting(
        False, "Never predict padding or the unknown token, which an imported tokenizer lacks."
    ),
    "model.without_parameters": Setting(
        "", "Parameters that the model lacks, and that count as zeros, as in *.bias.", listed=True
    ),
    "model.share_last_position": Setting(
        False, "Positions past the learned ones share the last vector, instead of being refused."
    ),
    "model.labels": Setting(
        False,
        "Predict a label at each source token, and never read it. A task with labels sets this.",
        needs=(lambda c: c.model.labels, "a task with labels, such as parity:train"),
    ),
    "model.dropout": _rate(0.1, "Dropout on embeddings and on the output of each layer."),
    "model.remat": Setting(
        False, "Gradient checkpointing: recompute each layer, to save memory.", resumable=True
    ),
    "model.encoder.kind": Setting(
        "transformer", f"The encoder: {_FAMILIES}. none makes a decoder-only model."
    ),
    "model.encoder.layers": _count(3, "The encoder's depth.", at_most=MAX_LAYERS),
    "model.encoder.features": _width("The encoder's width, both directions together."),
    "model.encoder.mixers": _mixers("encoder"),
    "model.decoder.kind": Setting("transformer", f"The decoder: {_FAMILIES}."),
    "model.decoder.layers": _count(3, "The decoder's depth.", at_most=MAX_LAYERS),
    "model.decoder.features": _width("The decoder's width."),
    "model.decoder.mixers": _mixers("decoder"),
    "model.attention.score": Setting(
        "scaled_dot", "Cross-attention's score: dot, scaled_dot, bilinear, mlp, none or a plugin's."
    ),
    "model.attention.self_score": Setting(
        "scaled_dot", "Self-attention's score. It has the same choices, except none."
    ),
    "model.attention.normaliser": Setting(
        "softmax", "Cross-attention's normaliser: softmax or a plugin's."
    ),
    "model.attention.self_normaliser": Setting(
        "softmax", "Self-attention's normaliser, with the same choices."
    ),
    "model.attention.eviction": Setting(
        "streaming",
        "Which key leaves a full cache: streaming, recent, h2o, tova, key_norm or a plugin's.",
        needs=(lambda c: c.model.attention.cache_budget, "model.attention.cache_budget"),
    ),
    # Training
    "train.steps": _count(
        3000, "The number of updates. Raise it to train a finished run further.", resumable=True
    ),
    "train.max_minutes": Setting(
        0.0,
        "Stop after this many minutes. The same command resumes. 0: no limit.",
        at_least=0,
        **_BOOKKEEPING,
    ),
    "train.batch_tokens": _count(1536, "Tokens on a batch's longer side, over all devices."),
    "train.buckets": _count(
        12,
        "The most length buckets, if rows are not packed. Fewer compile sooner, but pad more.",
        at_most=100,
        corpus="pairs",
    ),
    "train.microbatches": _count(1, "Gradient accumulation steps, to save memory.", resumable=True),
    "train.optimizer": Setting("adamw", "The optimizer: adamw, muon or a plugin's."),
    "train.learning_rate": Setting(
        3e-3, "The peak learning rate. Fine-tuning has a lower one.", at_least=0
    ),
    "train.schedule": _choice(
        "The decay after the warm-up. wsd holds the peak, and falls to 0 over the last fifth.",
        *("linear", "cosine", "inverse_sqrt", "constant", "wsd"),
    ),
    "train.warmup_steps": _count(
        None,
        "The steps in which the rate rises to its peak. None: a tenth of all, up to 4,000.",
        at_least=0,
        follows=lambda c: min(c.train.steps // 10, 4000),
    ),
    "train.adam_b1": _rate(0.9, "Adam's decay of the first moment."),
    "train.adam_b2": _rate(0.98, "Adam's decay of the second moment."),
    "train.adam_epsilon": Setting(1e-8, "Added to Adam's denominator.", at_least=1e-30),
    "train.weight_decay": Setting(
        0.01, "Weight decay for matrices. Biases and gains get none.", at_least=0
    ),
    "train.clip_norm": Setting(1.0, "Gradient clipping: the largest norm. 0: off.", at_least=0),
    "train.label_smoothing": Setting(
        None,
        "The probability that is spread over the vocabulary. None: 0.1, or 0 for text.",
        float,
        at_least=0,
        below=1,
        follows=lambda c: {"pairs": 0.1, "text": 0.0}[corpus_kind(c)],
        needs=_HAS_NO_TEACHER,
    ),
    "train.dtype": _choice(
        "The type of the activations. Parameters stay float32.",
        "float32",
        "bfloat16",
        resumable=True,
    ),
    "train.precision": _choice(
        "The precision of float32 products. default is TF32 on a GPU and bfloat16 on a TPU.",
        *PRECISIONS,
        resumable=True,
    ),
    "train.parallelism": _choice(
        "How a step is spread over devices.", "shard_map", "pmap", resumable=True
    ),
    "train.shard_state": Setting(
        False, "Shard parameters and optimizer state over the devices (FSDP).", resumable=True
    ),
    "train.log_every": _count(
        None,
        "Steps between rows of metrics.jsonl. Follows train.steps: a twentieth, up to 50.",
        follows=lambda c: min(-(-c.train.steps // 20), 50),
        **_BOOKKEEPING,
    ),
    "train.eval_every": _count(
        None,
        "Steps between dev scores. Follows train.steps: a tenth, from 100 to 5,000.",
        follows=lambda c: min(max(-(-c.train.steps // 10), 100), 5000),
        resumable=True,
    ),
    "train.dev_items": _count(None, "Score only this many dev items, evenly spaced. None: all."),
    "train.test_items": _count(
        None,
        "Score only this many test items at the end. 0: skip the test set.",
        at_least=0,
        resumable=True,
    ),
    "train.checkpoint_every": _count(
        None,
        "Steps between checkpoints. Follows train.eval_every.",
        leader="train.eval_every",
        resumable=True,
    ),
    "train.checkpoint_minutes": Setting(
        10.0,
        "Also save when the last checkpoint is this old. 0: never.",
        at_least=0,
        **_BOOKKEEPING,
    ),
    "train.keep": _count(3, "How many recent checkpoints are kept.", **_BOOKKEEPING),
    "train.keep_best": _count(3, "How many of the best checkpoints are kept.", **_BOOKKEEPING),
    "train.metric": Setting(
        None,
        "The dev score that picks the best checkpoint. None: bleu, or bits_per_character for text.",
        str,
        follows=lambda c: {"pairs": "bleu", "text": "bits_per_character"}[corpus_kind(c)],
    ),
    "train.patience": _count(
        5,
        "Stop after this many dev scores without a new best. 0: never stop early.",
        at_least=0,
        resumable=True,
    ),
    "train.min_delta": Setting(
        0.0,
        "For train.patience, a dev score is a new best only if it is this much better.",
        at_least=0,
        needs=(lambda c: c.train.patience, "train.patience above 0"),
        resumable=True,
    ),
    "train.cooldown_steps": _count(
        0,
        "When its patience runs out, a run takes this many more steps, while its rate falls to 0.",
        at_least=0,
        needs=(lambda c: c.train.patience, "train.patience above 0"),
    ),
    "train.stop_at": Setting(
        None,
        "Stop when the dev score is this good: the task is solved. None: never.",
        float,
        resumable=True,
        needs=_HAS_NO_TEACHER,
    ),
    "train.curriculum": Setting(
        0.0,
        "Start on the shortest sources, and double their length whenever the dev accuracy on them "
        "reaches this percentage. 0: no curriculum.",
        at_least=0,
        at_most=100,
        corpus="pairs",
    ),
    "train.repeated_rows": Setting(
        0.0,
        "The share of a batch's rows that repeat a short stretch of the text, so that a small "
        "model learns to use its context. It falls linearly to 0 over the run.",
        at_least=0,
        at_most=1,
        corpus="text",
    ),
    "train.init_from": Setting(
        "", "A workdir to fine-tune, which gives the model and the vocabulary.", resumable=True
    ),
    "train.freeze": Setting(
        "",
        "Parameters that stay fixed, as in *_table,encoder.*. A pattern after a - is trained.",
        listed=True,
    ),
    "train.teacher": Setting(
        "", "A workdir whose model this run learns to imitate, by distillation.", resumable=True
    ),
    "train.distill": _choice(
        "What is learnt from the teacher: its next-token distribution, or its mixers' outputs.",
        "logits",
        "layers",
        needs=(lambda c: c.train.teacher, "train.teacher"),
    ),
    # Search
    "search.beam_size": _count(
        1,
        "The beam's width. 1 is greedy search. Dev scores are always greedy.",
        at_most=MAX_BEAM,
        resumable=True,
    ),
    "search.alpha": Setting(
        1.0, "Hypotheses are ranked by log p / penalty^alpha.", at_least=0, resumable=True
    ),
    "search.length_penalty": _choice(
        "For n tokens, the penalty is n, or with gnmt (5 + n) / 6.",
        "length",
        "gnmt",
        resumable=True,
    ),
    "search.length_ratio": Setting(
        None,
        "Outputs end at length_ratio x source tokens + length_margin. None: from the corpus.",
        float,
        at_least=0,
        resumable=True,
    ),
    "search.length_margin": _count(10, "Further tokens that an output may have.", resumable=True),
}
