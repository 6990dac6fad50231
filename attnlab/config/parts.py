"""Derives the settings of parts from their constructors, and fills those constructors in.

A keyword-only argument is one of three things:

- with a default, the part's own setting, `model.NAME.KEYWORD`;
- without one, a built-in setting of that name, such as `features`, `heads` or `dropout`;
- annotated with a dataclass, a group that several parts share, `model.KEYWORD.FIELD`.
"""

import dataclasses
import functools
import inspect
import typing
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

from ml_collections import ConfigDict

from attnlab.config.layers import flatten
from attnlab.config.resolve import names_in
from attnlab.config.settings import SETTINGS, Setting
from attnlab.errors import UserError

# Each key that chooses a part, with the registry of its candidates.
Choices = Mapping[str, Any]
Group = TypeVar("Group")
_MAY_BE_NONE = ("model.encoder.kind", "model.attention.score")


class Part(NamedTuple):
    """A class that a config can choose, such as a mixer or an optimizer."""

    choice: str  # the key that chooses it, such as model.attention.score
    name: str  # under which it is registered
    cls: type

    def keywords(self) -> list[inspect.Parameter]:
        parameters = inspect.signature(self.cls.__init__).parameters.values()  # type: ignore[misc]
        return [p for p in parameters if p.kind is p.KEYWORD_ONLY and p.name != "rngs"]

    def beside(self, keyword: str) -> str:
        """Names a key in the section of the choosing key: heads gives model.attention.heads."""
        return f"{self.choice.rpartition('.')[0]}.{keyword}"

    def below_root(self, *names: str) -> str:
        """Names a key in the top section, such as `model` or `train`."""
        return ".".join([self.choice.partition(".")[0], *names])


def described(annotation: object, default: object) -> Setting:
    """Makes a Setting from a default and an annotation such as `Annotated[int, "Meaning."]`."""
    facts: dict[str, Any] = {"meaning": ""}
    if typing.get_origin(annotation) is Annotated:
        kind, about, *_ = typing.get_args(annotation)
        facts |= about if isinstance(about, dict) else {"meaning": str(about)}
        if typing.get_origin(kind) is Literal:
            facts["choices"] = typing.get_args(kind)
        elif default is None:
            facts["type"] = (*typing.get_args(kind), kind)[0]
    return Setting(tuple(default) if isinstance(default, list) else default, **facts)


def _is_group(keyword: inspect.Parameter) -> bool:
    return dataclasses.is_dataclass(keyword.annotation)


def group_settings(group: type, prefix: str) -> dict[str, Setting]:
    """Lists the settings that a dataclass declares as its annotated fields."""
    return {
        f"{prefix}.{field.name}": described(field.type, field.default)
        for field in dataclasses.fields(group)
        if typing.get_origin(field.type) is Annotated
    }


def built_in_settings(choices: Choices) -> dict[str, Setting]:
    """Lists the settings that the built-in parts declare."""
    settings: dict[str, Setting] = {}
    for choice, registry in choices.items():
        for part in (Part(choice, *named) for named in registry.built_in().items()):
            for keyword in part.keywords():
                if _is_group(keyword):
                    settings |= group_settings(keyword.annotation, part.below_root(keyword.name))
                elif keyword.default is not keyword.empty:
                    setting = described(keyword.annotation, keyword.default)
                    key = part.below_root(part.name, keyword.name)
                    settings[part.beside(keyword.name) if setting.flat else key] = setting
    return settings


class Parts:
    """The parts that a config chooses, and the key from which each of their keywords comes."""

    def __init__(
        self, config: ConfigDict, choices: Choices, built_in: Mapping[str, Setting]
    ) -> None:
        self._given, self._choices, self._built_in = flatten(config), choices, built_in
        self._groups = {key.rpartition(".")[0] for key in built_in}
        self.chosen = {choice: list(self._named_by(choice)) for choice in choices}
        self.settings: dict[str, Setting] = {}  # the settings that plugins add
        self.owners: dict[str, tuple[Part, str]] = {}  # the part and the keyword behind each
        self.read: set[str] = set()  # the keys that constructors have used
        self._keys = {
            part: {keyword.name: self._key(part, keyword) for keyword in part.keywords()}
            for parts in self.chosen.values()
            for part in parts
        }

    def _named_by(self, choice: str) -> Iterator[Part]:
        value = self._given.get(choice, SETTINGS[choice].default)
        for name in names_in(value) if SETTINGS[choice].listed else [str(value)]:
            if not (name == "none" and choice in _MAY_BE_NONE):
                try:
                    yield Part(choice, name, self._choices[choice][name])
                except ValueError as error:
                    hint = "For one of your own, list its file in plugins."
                    raise UserError(f"{choice}: {error} {hint}") from None

    def _key(self, part: Part, keyword: inspect.Parameter) -> str:
        """Finds the key that fills a keyword. A plugin's new setting is added to `settings`."""
        setting, shared = (
            described(keyword.annotation, keyword.default),
            self.shared(part, keyword.name),
        )
        if shared and (keyword.default is keyword.empty or setting.flat or self._is_group(shared)):
            return shared
        if keyword.default is keyword.empty:
            raise UserError(f"The setting {keyword.name} of {part.name} needs a default value.")
        registry, name = self._choices[part.choice], part.name.replace(".", "_")
        key = part.below_root(name, keyword.name)
        namesake = registry.built_in().get(part.name)  # a plugin may replace one of the gallery
        if namesake is part.cls:
            return key
        is_taken = not namesake and bool({key, part.below_root(name)} & self._built_in.keys())
        if is_taken or self.settings.get(key, setting).default != setting.default:
            key = part.below_root(f"{name}_{registry.noun}", keyword.name)
        self.settings[key], self.owners[key] = setting, (part, keyword.name)
        return key

    def shared(self, part: Part, keyword: str) -> str | None:
        """Finds the built-in setting, or group of settings, that has a keyword's name."""
        keys = [part.beside(keyword), part.below_root(keyword)]
        keys += [part.below_root("attention", keyword)] * (part.choice.endswith("mixers"))
        return next((key for key in keys if key in self._built_in or self._is_group(key)), None)

    def _is_group(self, key: str) -> bool:
        return key in self._groups

    def known(self) -> dict[str, Setting]:
        """Lists the built-in settings, the chosen parts', and other parts' that were given."""
        parts = (Part(c, *named) for c, r in self._choices.items() for named in r.classes.items())
        of_others = {
            key: described(keyword.annotation, keyword.default)
            for part in parts
            for keyword in part.keywords()
            if (key := part.below_root(part.name, keyword.name)) in self._given
            and keyword.default is not keyword.empty
            and key not in self._built_in
        }
        return {**self._built_in, **of_others, **self.settings}

    def takes(self, key: str) -> bool:
        """Whether a chosen part's constructor is given that setting."""
        return any(key in keys.values() for keys in self._keys.values())

    def is_for_parts(self, key: str) -> bool:
        """Whether a setting counts only if a constructor reads it."""
        return key.startswith("model.") or key not in SETTINGS or key in self._all_shared

    @functools.cached_property
    def _all_shared(self) -> set[str | None]:
        parts = (Part(c, *n) for c, r in self._choices.items() for n in r.built_in().items())
        return {self.shared(part, keyword.name) for part in parts for keyword in part.keywords()}

    def constructors(self, choice: str, config: ConfigDict) -> list[Callable[..., Any]]:
        """Returns the classes that a key chooses, with their keywords filled in from a config."""

        def constructor(part: Part) -> Callable[..., Any]:
            def construct(*arguments: object, **more: object) -> object:
                keys = self._keys[part]
                settings = {k.name: self._value(k, keys[k.name], config) for k in part.keywords()}
                return part.cls(*arguments, **settings, **more)

            return construct

        return [constructor(part) for part in self.chosen[choice]]

    def _value(self, keyword: inspect.Parameter, key: str, config: ConfigDict) -> object:
        if _is_group(keyword):
            return self.group(keyword.annotation, key, config)
        self.read |= {other for other in self._given if f"{other}.".startswith(f"{key}.")}
        if key in self.chosen:
            return self.constructors(key, config)
        return config[key].to_dict() if isinstance(config[key], ConfigDict) else config[key]

    def group(self, cls: type[Group], prefix: str, config: ConfigDict, **more: object) -> Group:
        """Fills in a dataclass of settings. The instance notes which of its fields are read."""
        read = self.read

        class Watched(cls):  # type: ignore[misc, valid-type]
            def __getattribute__(self, name: str) -> object:
                read.add(f"{prefix}.{name}")
                return super().__getattribute__(name)

        names = (key.rpartition(".")[2] for key in group_settings(cls, prefix))
        return Watched(**{name: config[f"{prefix}.{name}"] for name in names}, **more)
