"""What a conversion is asked to do: its checked arguments, and the config of each stage."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence

from ml_collections import ConfigDict

from attnlab.attention.mixers import MIXERS, SelfAttention
from attnlab.config.layers import override
from attnlab.config.resolve import checked, names_in
from attnlab.config.settings import SETTINGS, corpus_kind
from attnlab.errors import UserError
from attnlab.runs.config import base_config, resolve_stored
from attnlab.runs.migrations import read_config
from attnlab.runs.plugins import run_plugin, run_stored_plugins
from attnlab.runs.workdir import Workdir
from attnlab.runtime.storage import Json, locate
from attnlab.studies.probes import variant_of
from attnlab.training.configuring import configure
from attnlab.training.preparing import inputs_stamp
from attnlab.training.sources import file_hash

MIXERS_KEY = "model.decoder.mixers"
_REPLACED = "attention", "window"  # the parent's mixers that a conversion replaces
_LONGEST_WINDOW = 256
_FIRST_STAGE_SHARE = 2 / 3  # of the training tokens
_LEARNING_RATES = {"layers": 4e-3, "logits": 4e-4}
_BOTH_STAGES = {
    "data.running_text": True,
    "data.hold_out_test": True,
    "train.optimizer": "adamw",
    "train.weight_decay": 0.0,
    "train.patience": 0,
    "train.dev_items": 8,
    "train.log_every": 20,
    "train.keep": 1,
    "train.keep_best": 1,
}
# A conversion sets these itself. Each is given with the flag that decides it.
_OWN_SETTINGS = {
    MIXERS_KEY: "--mixer and --layers",
    "data.train": "--text",
    "train.steps": "--tokens",
    "train.init_from": "--workdir",
    "train.teacher": "--workdir",
    "train.distill": "`attnlab train` for a single stage",
    "plugins": "--plugins",
}


def layer_path(layer: int) -> str:
    return f"decoder.stack.layers.{layer}"


@dataclasses.dataclass(frozen=True)
class Plan:
    parent: Workdir
    parent_config: ConfigDict
    mixer: str
    plugins: Sequence[str]
    text: str
    tokens: int  # the training tokens of both stages together
    asked_layers: Sequence[str]  # "half", "all" or numbers
    settings: Mapping[str, object]  # the user's, for both stages

    @classmethod
    def checked(
        cls,
        parent: Workdir,
        mixer: str,
        plugins: Sequence[str],
        text: str,
        tokens: int,
        layers: Sequence[str],
        settings: Mapping[str, object],
        trust_code: bool,
    ) -> "Plan":
        """Runs the plugins, and refuses all that can be found wrong without reading the text."""
        for key in sorted(settings.keys() & _OWN_SETTINGS.keys()):
            raise UserError(f"convert sets {key} itself. Use {_OWN_SETTINGS[key]} instead.")
        run_stored_plugins(parent, trust_code)
        for name in plugins:
            run_plugin(locate(name))
        of_mixer = dict(variant_of(mixer))
        name = mixer.partition(":")[0].strip()
        if "," in mixer or name not in MIXERS.classes:
            raise UserError(
                f"--mixer takes one mixer, and {mixer} is a pattern or a normaliser. Choose the "
                f"layers with --layers. A normaliser reaches all layers: use `attnlab train`."
            )
        del of_mixer[MIXERS_KEY]
        config = resolve_stored(read_config(parent))
        if corpus_kind(config) != "text" or config.model.decoder.kind != "transformer":
            raise UserError(
                f"{parent} is no Transformer language model, which convert needs. Import one, as "
                f"in `attnlab import --model=distilbert/distilgpt2`."
            )
        all_plugins = [*map(str, parent.plugin_copies()), *plugins]
        plan = cls(
            parent, config, name, all_plugins, text, tokens, layers, {**of_mixer, **settings}
        )
        if not plan.candidates:
            raise UserError(
                f"{parent} has no attention layer that {name} could replace. Name another mixer."
            )
        plan.chosen_layers(dict.fromkeys(plan.candidates, 0.0))
        return plan

    @functools.cached_property
    def parents_mixers(self) -> list[str]:
        decoder = self.parent_config.model.decoder
        pattern = names_in(decoder.mixers)
        return [pattern[layer % len(pattern)] for layer in range(decoder.layers)]

    @functools.cached_property
    def candidates(self) -> list[int]:
        """The layers whose mixer can be replaced."""
        replaced = {*_REPLACED} - {self.mixer}
        return [layer for layer, name in enumerate(self.parents_mixers) if name in replaced]

    def chosen_layers(self, losses: Mapping[int, float]) -> list[int]:
        """Picks the layers to convert, given what each loses when it alone is converted."""
        if list(self.asked_layers) == ["all"]:
            return self.candidates
        if list(self.asked_layers) == ["half"]:
            return sorted(sorted(losses, key=losses.__getitem__)[: max(len(losses) // 2, 1)])
        for name in self.asked_layers or [""]:
            if not (name.isdecimal() and int(name) in self.candidates):
                raise UserError(
                    f"{self.parent} has no attention layer {name!r}. --layers takes half, all, or "
                    f"some of {','.join(map(str, self.candidates))}."
                )
        return sorted(set(map(int, self.asked_layers)))

    def pattern(self, layers: Sequence[int], mixer: str) -> str:
        """Writes the parent's mixers, with `mixer` in these layers."""
        names = self.parents_mixers
        return ",".join(mixer if layer in layers else name for layer, name in enumerate(names))

    @property
    def window(self) -> int:
        usual = min(self.parent_config.data.window, _LONGEST_WINDOW)
        return self._setting("data.window", usual)

    def _setting(self, key: str, usual: int) -> int:
        return checked(key, self.settings.get(key, usual), SETTINGS[key])

    def first_stage(self) -> ConfigDict:
        """Fits the mixer to every layer, each on its teacher's input."""
        return self._stage("layers", self.parent, self.candidates, _FIRST_STAGE_SHARE, {})

    def second_stage(self, fitted: Workdir, layers: Sequence[int]) -> ConfigDict:
        """Trains the mixers of these layers together, on the parent's logits."""
        trained = [f"-{layer_path(layer)}.self_attention.*" for layer in layers]
        freezing = {"train.freeze": ",".join(["*", *trained])}
        config = self._stage("logits", fitted, layers, 1 - _FIRST_STAGE_SHARE, freezing)
        return override(config, {"seed": config.seed ^ 1})  # another seed reads other text

    def _stage(
        self, distill: str, start: Workdir, layers: Sequence[int], share: float, of_stage: Json
    ) -> ConfigDict:
        batch_tokens = self._setting("train.batch_tokens", self.window)
        steps = math.ceil(share * self.tokens / max(batch_tokens, self.window))
        pattern = self.pattern(layers, self.mixer)
        recipe = {
            **_BOTH_STAGES,
            **of_stage,
            MIXERS_KEY: pattern,
            "plugins": tuple(self.plugins),
            "data.train": self.text,
            "data.window": self.window,
            "model.dropout": 0.0,
            "train.init_from": str(start),
            "train.teacher": str(self.parent),
            "train.distill": distill,
            "train.learning_rate": _LEARNING_RATES[distill],
            "train.batch_tokens": batch_tokens,
            "train.steps": steps,
            "train.eval_every": math.ceil(steps / 3),
        }
        if any(issubclass(MIXERS[name], SelfAttention) for name in names_in(pattern)):
            recipe["model.attention.dropout"] = 0.0
        return override(base_config(), recipe | {**self.settings})

    def identity(self) -> Json:
        """Lists what decides the result, by the flag that gives it. Files count by content."""
        config = configure(self.first_stage())
        return {
            "--workdir or --text": inputs_stamp(config),
            "--mixer": self.mixer,
            "--plugins": [file_hash(locate(name)) for name in self.plugins],
            "--layers": list(self.asked_layers),
            "--tokens": self.tokens,
            "--config": {
                key: str(value)
                for key, value in self.settings.items()
                if not (key in SETTINGS and SETTINGS[key].resumable)
            },
        }
