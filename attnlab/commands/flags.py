"""Every command's purpose and flags. This file imports no JAX."""

import dataclasses
from collections.abc import Sequence

from absl import flags

from attnlab.config.presets import preset_names
from attnlab.config.settings import SETTINGS
from attnlab.launch.vm import KNOWN
from attnlab.search.options import OPTIONS


@dataclasses.dataclass(frozen=True)
class Flag:
    name: str
    meaning: str
    kind: type = str  # str, int, float, bool, or list for values with commas between them
    default: object = None
    choices: Sequence[str] = ()
    at_least: int | None = None
    at_most: int | None = None
    repeats: bool = False  # whether the flag may be given several times
    if_missing: str = ""  # if this is set, the flag is required, and this is the error

    def define(self, values: flags.FlagValues) -> None:
        parsers: dict[type, flags.ArgumentParser] = {
            str: flags.EnumParser(self.choices) if self.choices else flags.ArgumentParser(),
            int: flags.IntegerParser(self.at_least, self.at_most),
            float: flags.FloatParser(),
        }
        facts = self.name, self.default, self.meaning, values
        if self.kind in parsers and not self.repeats:
            serializer = flags.ArgumentSerializer[object]()
            flags.DEFINE(parsers[self.kind], *facts, serializer=serializer)
        else:
            definers = {
                str: flags.DEFINE_multi_string,
                bool: flags.DEFINE_bool,
                list: flags.DEFINE_list,
            }
            definers[self.kind](*facts)  # type: ignore[operator]


@dataclasses.dataclass(frozen=True)
class Command:
    purpose: str
    flags: Sequence[Flag]
    settings: str = ""  # if the command takes --config.KEY=VALUE, this explains it
    lists_settings: bool = False  # whether its help lists every setting
    actions: Sequence[str] = ()  # one of these words must follow the command
    module: str = ""  # by default the command's name


def _switch(name: str, meaning: str) -> Flag:
    return Flag(name, meaning, bool, False)


def _count(name: str, meaning: str, at_least: int = 1, at_most: int | None = None) -> Flag:
    return Flag(name, meaning, int, at_least=at_least, at_most=at_most)


def _format(meaning: str) -> Flag:
    return Flag("format", meaning, default="text", choices=("text", "jsonl"))


def _model(precision: str | None = None) -> list[Flag]:
    """The flags that load a model. Without a `precision`, search is fast and all else is exact."""
    dtypes, precisions = SETTINGS["train.dtype"].choices, SETTINGS["train.precision"]
    return [
        Flag(
            "workdir",
            "The run's folder. Repeat it for an ensemble.",
            repeats=True,
            if_missing="Name the trained model's folder, as in --workdir=runs/default.",
        ),
        Flag("checkpoint", "The checkpoint to load: best, last or a step.", default="best"),
        Flag("average", "Average this many best or last checkpoints.", int, 1, at_least=1),
        _TRUST_CODE,
        _count(
            "batch_size",
            "Sentences that run at once. By default up to 64 a device, or 128 if greedy.",
        ),
        Flag(
            "dtype", "The activations' type. bfloat16 is for accelerators.", str, dtypes[0], dtypes
        ),
        Flag("precision", precisions.meaning, str, precision, precisions.choices),
        Flag(
            "without_heads",
            "Heads whose outputs are set to zero, as in decoder:9.9,cross:3.1.",
            list,
        ),
    ]


_TRUST_CODE = _switch("trust_code", "Run the plugins that a workdir holds.")
_OUTPUT = Flag("output", "The file to write. By default it is standard output.")
_CORPUS = "Pairs as a.de,a.en, a table, a name such as multi30k:val, or documents."
_RUN = [
    Flag("config", f"A Python file or a preset: {', '.join(preset_names())}.", default="default"),
    Flag("workdir", "The run's folder. By default it is runs/CONFIG_NAME."),
]
READING = [
    Flag(
        "source_column",
        "A table's source column, by header or number from 1. By default the run's.",
    ),
    Flag("target_column", "A table's target column, or its column of documents."),
    Flag("separator", "The text between a table's columns, if that is not a tab or |||."),
    Flag("sheet", "The sheet to read, in a workbook that has several."),
    Flag("encoding", "The encoding of input that is not UTF-8 and has no byte-order mark."),
]
_SEARCH = [Flag(name, option.describe(), option.kind) for name, option in OPTIONS.items()]
_HOSTS = [
    _switch(
        "distributed", "Share the work among the hosts of a Slurm or Open MPI job, or a TPU slice."
    ),
    Flag(
        "coordinator",
        "Host 0's ADDRESS:PORT, if there is no such job. It needs --hosts and --host.",
    ),
    _count("hosts", "The number of hosts."),
    _count("host", "This host's number, from 0.", at_least=0),
    Flag("join_seconds", "How long to wait for all hosts to start.", int, 300, at_least=1),
]
_STUDY = [
    _switch("dry_run", "Check and list the runs and their costs, and train none."),
    Flag("shard", "I/N trains only part I of N, counted from 0."),
    Flag("seeds", "Seeds that replace the study's, as in 0,1,2.", list),
    _switch("large", "Use the study's settings for accelerators."),
    _count(
        "jobs", "Runs side by side. By default there is one for each GPU, or else for each core."
    ),
    _TRUST_CODE,
]
_LAYER = "The layer, from 0. By default it is the last, or of 3 or more the one before."
_HEAD = "The head, from 0. By default the layer's heads are averaged."

_FOR_TRAINING = "Settings, as --config.KEY=VALUE, with the defaults that presets start from:"
_FOR_A_STUDY = (
    "--config.KEY=VALUE changes a setting in every run. `attnlab train --help` lists them."
)
_FOR_A_MODEL = (
    "--config.KEY=VALUE runs the trained weights under another setting: model.*, search.*, "
    "data.window, data.paragraphs or plugins. `attnlab train --help` lists them."
)

COMMANDS = {
    "train": Command(
        "Prepares the data, trains or resumes, scores the test set and writes the report.",
        [*_RUN, Flag("profile", "A folder for a jax.profiler trace of 5 steps."), *_HOSTS],
        _FOR_TRAINING,
        lists_settings=True,
    ),
    "prepare": Command(
        "Only prepares the data, on a CPU, and shows what it read.",
        _RUN,
        _FOR_TRAINING,
        lists_settings=True,
    ),
    "evaluate": Command(
        "Prints BLEU, chrF, error rates and perplexity, or a language model's bits per byte.",
        [
            *_model("highest"),
            *READING,
            Flag(
                "corpus",
                f"{_CORPUS} s.en,r1.fr,r2.fr has two references. dev and test name the run's own "
                f"sets, and test is the default.",
            ),
            _switch("json", "Print one JSON object."),
            Flag("output", "A .jsonl file for each item's source, reference, output and score."),
            Flag("plot", "A .png, .svg or .pdf file for a language model's loss by position."),
            *_SEARCH,
            *_HOSTS,
        ],
        _FOR_A_MODEL,
    ),
    "translate": Command(
        "Writes one output line for each input line.",
        [
            *_model(),
            *READING,
            Flag("input", "A file of lines, or a table. By default it is standard input."),
            _OUTPUT,
            _format("text puts tabs between the n best outputs. jsonl adds tokens and scores."),
            *_SEARCH,
            Flag("target_prefix", "Every output starts with this text.", default=""),
            Flag("target_prefix_file", "A file with a prefix for each input line."),
            Flag("profile", "A folder for a jax.profiler trace."),
        ],
        _FOR_A_MODEL,
    ),
    "generate": Command(
        "Prints a prompt and a language model's continuation, or the likeliest next words.",
        [
            *_model(),
            *READING,
            Flag("prompt", "The text to continue. By default it is empty.", default=""),
            Flag("input", "A file with a prompt on each line, a table, or - for standard input."),
            _OUTPUT,
            _count("next_words", "List this many likeliest next words, and continue nothing."),
            _format("text puts a blank line between outputs. jsonl adds tokens and scores."),
            _switch(
                "truncate_prompt", "Read only the end of a prompt that is longer than the context."
            ),
            *(flag for flag in _SEARCH if flag.name != "max_length"),
            Flag("max_length", "The most tokens to write. By default it is 100.", int),
        ],
        _FOR_A_MODEL,
    ),
    "score": Command(
        "Gives the log-probability of each pair's target: in total, per token, and of each token.",
        [
            *_model("highest"),
            *READING,
            Flag(
                "corpus",
                _CORPUS,
                if_missing="Name the pairs to score, as in --corpus=a.de,a.en or --corpus=a.tsv.",
            ),
            _OUTPUT,
            _format(
                "text gives the total, the mean and each token's score. jsonl adds the tokens."
            ),
        ],
        _FOR_A_MODEL,
    ),
    "inspect": Command(
        "Exports attention: a viewer, figures, arrays, word alignments and each head's entropy.",
        [
            *_model(),
            *READING,
            Flag(
                "input", "Lines or a table that the model reads. By default it is standard input."
            ),
            Flag("corpus", f"Sources with given targets, in place of --input. {_CORPUS}"),
            Flag(
                "output",
                "A .html, .png, .svg, .pdf or .npz file. Repeat it for several.",
                repeats=True,
            ),
            _switch("alignments", "Print each line's word alignment, as in 0-0 1-2."),
            _switch("entropy", "Print each head's mean entropy, in bits."),
            _count(
                "line",
                "Take only this line, from 1. A figure shows one line, by default the first.",
            ),
            Flag(
                "kind",
                "The attention that a figure shows: cross, encoder or decoder. By default it is "
                "the first of these that the model has.",
                choices=("cross", "encoder", "decoder"),
            ),
            _count("layer", f"For figures and alignments. {_LAYER}", at_least=0),
            _count("head", _HEAD, at_least=0),
            _switch("all_heads", "Draw every layer and head in one figure."),
            *_SEARCH,
        ],
        _FOR_A_MODEL,
    ),
    "heads": Command(
        "Tells each head's pattern, and with a corpus how much the loss rises without the head.",
        [
            *_model("highest"),
            *READING,
            Flag("corpus", f"The text on which the loss is measured. {_CORPUS}"),
            _count(
                "items", "Take only this many of its items, evenly spaced. Each head costs a pass."
            ),
            Flag(
                "output",
                "A .png, .svg or .pdf file for the heat map, or .html with the viewer. Repeat it "
                "for several.",
                repeats=True,
            ),
            _switch("json", "Print a JSON list, with an object for each head."),
        ],
        _FOR_A_MODEL,
    ),
    "align": Command(
        "Writes word alignments for given pairs, or finds the attention that aligns best.",
        [
            *_model(),
            *READING,
            Flag(
                "corpus",
                "Pairs as a.de,a.en, a table, or a corpus's name.",
                if_missing="Name the pairs to align, as in --corpus=a.de,a.en or --corpus=a.tsv.",
            ),
            Flag(
                "prefix",
                "Words that are read before each source but not aligned, such as T5's task.",
                default="",
            ),
            Flag(
                "gold",
                "Gold links, a line for each pair. Half choose the head, and half score it.",
            ),
            _count(
                "gold_from",
                "The first word's number in the gold links, if they do not show it.",
                0,
                1,
            ),
            _count("layer", _LAYER, at_least=0),
            _count("head", _HEAD, at_least=0),
            _count(
                "shift",
                "0, the default, takes the step that writes a target token, and 1 the next.",
                0,
                1,
            ),
            Flag(
                "output",
                "A file for the alignments. Without --gold, the default is standard output.",
            ),
            _switch("json", "Print the scores as JSON, or each pair's links as a list."),
        ],
        _FOR_A_MODEL,
    ),
    "report": Command(
        "Draws the report.html of a run that has none, such as a run of a study.",
        [
            Flag(
                "workdir",
                "A run that has finished.",
                if_missing="Name the run's folder, as in --workdir=runs/default.",
            ),
            _TRUST_CODE,
        ],
    ),
    "harness": Command(
        "Runs the tasks of lm-evaluation-harness on a model.",
        [
            *_model("highest"),
            Flag(
                "tasks",
                "The harness's names for the tasks, as in lambada_openai,piqa.",
                list,
                if_missing="Name the tasks, as in --tasks=lambada_openai.",
            ),
            Flag("include_path", "A folder with the YAML files of more tasks."),
            _count("limit", "Take only this many items from the start of each task."),
            _count(
                "num_fewshot", "Solved examples before each item. By default the task decides.", 0
            ),
            _switch(
                "truncate_prompt", "Read only the end of a prompt whose solved examples do not fit."
            ),
            _switch("json", "Print each task's metrics as one JSON object."),
        ],
        _FOR_A_MODEL,
    ),
    "study": Command(
        "Trains variants with several seeds, and tells which of their differences are real.",
        [
            Flag("config", "A Python file with get_study()."),
            Flag("workdir", "The study's folder. By default it is runs/FILE_NAME."),
            Flag("metric", "The score to compare, in place of the study's."),
            Flag(
                "baseline",
                "The variant that the others are compared with. By default it is the first.",
            ),
            Flag(
                "compare",
                "Compares trained runs instead. Give NAME=WORKDIR,WORKDIR,... for each variant, "
                "the baseline first.",
                repeats=True,
            ),
            Flag("corpus", "The test set for --compare. By default it is the runs' own."),
            *_STUDY,
        ],
        _FOR_A_STUDY,
    ),
    "scorecard": Command(
        "Runs seven probes on a mixer beside attention, each tuned and with seeds.",
        [
            Flag(
                "mixer",
                "A mixer or normaliser, or a pattern such as gated_delta,attention. Settings may "
                "follow, as in window:size=16. Repeat it for several.",
                repeats=True,
                if_missing="Name a mixer, as in --mixer=window or --mixer=mine --plugins=mine.py.",
            ),
            Flag("plugins", "Python files that register mixers, separated by commas.", list),
            Flag(
                "probes",
                "Run only these of recall, fuzzy_recall, selective_copy, parity, text, repeats and "
                "length. The probe scaling runs only if you name it.",
                list,
            ),
            Flag(
                "text", "The corpus of the language models. By default it is Python's source code."
            ),
            Flag(
                "workdir", "A folder with a study for each probe. By default it is runs/scorecard."
            ),
            _switch("json", "Print a list with an object for each mixer and probe."),
            *_STUDY,
        ],
        _FOR_A_STUDY,
    ),
    "import": Command(
        "Makes a workdir of a pretrained model, such as T5, GPT-2, Llama or Mamba-2.",
        [
            Flag(
                "model",
                "A name on the Hugging Face hub, such as openai-community/gpt2, or a folder.",
                if_missing="Name the model, as in --model=google-t5/t5-small or --model=FOLDER.",
            ),
            Flag("workdir", "The new run's folder. By default it is runs/MODEL_NAME."),
            Flag(
                "ignore_keys",
                "Keys of the model's configs to leave out, if the import refuses them.",
                list,
            ),
        ],
        module="import_model",
    ),
    "convert": Command(
        "Gives a pretrained language model another mixer by distillation, and reports the loss.",
        [
            Flag(
                "workdir",
                "The parent: an imported or trained Transformer language model.",
                if_missing="Name the parent's folder, as in --workdir=runs/smol.",
            ),
            Flag(
                "mixer",
                "The new mixer. Settings may follow, as in gated_delta:decay=channel.",
                if_missing="Name a mixer, as in --mixer=gated_delta.",
            ),
            Flag("plugins", "Python files that register mixers, separated by commas.", list),
            Flag(
                "text",
                "The documents to train on. Their end is held out for the report.",
                if_missing="Name a text to train on, as in --text=book.txt.",
            ),
            Flag(
                "output",
                "The converted model's folder.",
                if_missing="Name the new model's folder, as in --output=runs/converted.",
            ),
            Flag(
                "layers",
                "The layers to convert: the half that loses least, all, or numbers, as in 1,3,5.",
                list,
                "half",
            ),
            Flag("tokens", "The training tokens of both stages together.", int, 75_000, at_least=1),
            _switch("json", "Print the results as one JSON object."),
            _TRUST_CODE,
        ],
        "--config.KEY=VALUE changes a setting in both stages. `attnlab train --help` lists them.",
    ),
    "export": Command(
        "Writes an imported or fine-tuned GPT-2, Llama or T5 as a folder that transformers loads.",
        [
            *_model(),
            Flag(
                "output",
                "A new folder.",
                if_missing="Name the folder to write, as in --output=exported.",
            ),
        ],
        _FOR_A_MODEL,
    ),
    "check": Command(
        "Checks your own parts, or else a new GPU or TPU against the CPU, and its speed.",
        [
            Flag("plugins", "Python files, separated by commas, whose parts are checked.", list),
            Flag(
                "config",
                "A Python file or a preset whose model is timed, without a corpus.",
                default="transformer",
            ),
            *_HOSTS,
        ],
        _FOR_TRAINING,
        lists_settings=True,
    ),
    "tpu": Command(
        "Runs a config on a TPU VM: launch, status, logs or delete.",
        [
            Flag("config", "A Python file or a preset, as for train.", default="default"),
            Flag(
                "workdir",
                "gs://BUCKET/FOLDER, or a folder on the VM. The default is runs/CONFIG_NAME.",
            ),
            Flag("name", "The VM's name.", default="attnlab"),
            Flag("zone", "The VM's zone. By default it is gcloud's.", default=""),
            Flag("project", "The Google Cloud project. By default it is gcloud's.", default=""),
            Flag("accelerator_type", f"The type of a new VM: {KNOWN}.", default=""),
            _switch("spot", "Create a cheaper VM that can be pre-empted."),
            _switch(
                "watch",
                "Wait, replace the VM if it is pre-empted, and delete it when training ends.",
            ),
            _switch("yes", "Create and delete without asking."),
            _switch("dry_run", "Print the gcloud commands, and run none."),
        ],
        "launch also takes --config.KEY=VALUE. `attnlab train --help` lists the settings.",
        actions=("launch", "status", "logs", "delete"),
    ),
}
