"""A config that knows where each of its values came from."""

import enum
from collections.abc import Iterable, Mapping
from typing import Any, TypedDict

from ml_collections import ConfigDict

from attnlab.errors import UserError, did_you_mean

# Settings by their dotted keys. Each value has its setting's type, which `resolve` checks.
Values = Mapping[str, Any]


class Origin(enum.IntEnum):
    """The layers of a config. A later one overrides an earlier one."""

    DEFAULT = 0
    PRESET = 1
    PARENT = 2  # the model that is fine-tuned
    STORED = 3  # the run that is resumed or loaded
    USER = 4


class Config(ConfigDict):
    """A ConfigDict with origins. Any value that is assigned to it counts as the user's."""

    _origins: dict[str, Origin]  # a value of this section without an entry is the user's
    _preset: str | None

    def __init__(self, *arguments: object, **options: object) -> None:
        self.__dict__.update(_origins={}, _preset="")
        super().__init__(*arguments, **options | {"type_safe": False})  # `resolve` checks types

    def __setitem__(self, name: str, value: object) -> None:
        super().__setitem__(name, value)
        self._origins.pop(name, None)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.__dict__.update(_origins=dict(state["_origins"]), _preset=state["_preset"])


def nest(
    values: Values, origins: Mapping[str, Origin] | None = None, preset: str | None = ""
) -> Config:
    """Builds a config from dotted keys. A key without an origin is the user's."""
    config = Config()
    for key, value in values.items():
        *sections, name = key.split(".")
        section = config
        for part in sections:
            if part not in section:
                section[part] = Config()
            section = section[part]
        section[name] = value
        section._origins[name] = (origins or {}).get(key, Origin.USER)
    config.__dict__["_preset"] = preset
    return config


def flatten(config: ConfigDict | Values) -> dict[str, Any]:
    """Lists all values by their dotted keys."""
    flat = {}
    for name, value in config.items():
        if isinstance(value, ConfigDict | dict):
            flat.update({f"{name}.{key}": leaf for key, leaf in flatten(value).items()})
        else:
            flat[name] = value
    return flat


def origins(config: ConfigDict | Values) -> dict[str, Origin]:
    """Lists each value's origin by its dotted key."""
    by_key, section_origins = {}, config._origins if isinstance(config, Config) else {}
    for name, value in config.items():
        if isinstance(value, ConfigDict | dict):
            by_key.update({f"{name}.{key}": origin for key, origin in origins(value).items()})
        else:
            by_key[name] = section_origins.get(name, Origin.USER)
    return by_key


def layer(config: ConfigDict, origin: Origin = Origin.USER) -> dict[str, Any]:
    """The values of one origin, by dotted key."""
    values = flatten(config)
    return {key: values[key] for key, key_origin in origins(config).items() if key_origin == origin}


def preset_of(config: ConfigDict) -> str | None:
    """Names the preset that a config starts from: "" for none, and None if that is not known."""
    return config._preset if isinstance(config, Config) else ""


def override(config: ConfigDict, values: Values, origin: Origin = Origin.USER) -> Config:
    """Returns a copy with dotted keys set, except those that a later layer has set.

    Unknown keys pass, since a plugin may declare them.
    """
    flat, known = flatten(config), origins(config)
    for key in values.keys() - flat.keys():
        if inside := [other for other in flat if other.startswith(f"{key}.")]:
            raise UserError(f"{key} is a group of settings. Set one of them, such as {inside[0]}.")
        if "" in key.split(".") or any(key.startswith(f"{other}.") for other in flat):
            raise unknown_key(key, flat)
    values = {key: value for key, value in values.items() if known.get(key, origin) <= origin}
    return nest(flat | values, known | dict.fromkeys(values, origin), preset_of(config))


def with_origin(config: ConfigDict, keys: Iterable[str], origin: Origin) -> Config:
    """Returns a copy in which these keys keep their values, but get another origin."""
    return nest(flatten(config), origins(config) | dict.fromkeys(keys, origin), preset_of(config))


class Layers(TypedDict):
    """A config as plain values, which can be sent to another process."""

    preset: str | None
    of_preset: Values
    of_user: Values


def as_layers(config: ConfigDict) -> Layers:
    of_preset = layer(config, Origin.PRESET)
    return Layers(preset=preset_of(config), of_preset=of_preset, of_user=layer(config))


def from_layers(preset: str | None, of_preset: Values, of_user: Values) -> Config:
    return override(nest(of_preset, dict.fromkeys(of_preset, Origin.PRESET), preset), of_user)


def unknown_key(key: str, known: Mapping[str, object]) -> UserError:
    same_name = [other for other in known if other.split(".")[-1] == key.split(".")[-1]]
    hint = f" Did you mean {' or '.join(same_name)}?" if same_name else did_you_mean(key, known)
    return UserError(f"There is no setting {key}.{hint} `attnlab train --help` lists them all.")
