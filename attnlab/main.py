"""The command line: picks the command, parses its flags, and turns a mistake into one message."""

import importlib
import sys
from collections.abc import Sequence
from types import ModuleType

from absl import flags

from attnlab.commands import cluster
from attnlab.errors import UserError, did_you_mean
from attnlab.runtime.process import guarded, set_up_process

COMMANDS = {
    "train": "train",
    "prepare": "prepare",
    "evaluate": "evaluate",
    "translate": "translate",
    "generate": "generate",
    "score": "score",
    "inspect": "inspect",
    "heads": "heads",
    "align": "align",
    "report": "report",
    "harness": "harness",
    "study": "study",
    "scorecard": "scorecard",
    "import": "import_model",
    "export": "export",
    "check": "check",
    "tpu": "tpu",
}
_OVERRIDE = "--config."


def _module(command: str) -> ModuleType:
    if command not in COMMANDS:
        raise UserError(
            f"There is no command {command!r}.{did_you_mean(command, COMMANDS)} "
            f"The commands are {', '.join(COMMANDS)}."
        )
    return importlib.import_module(f"attnlab.commands.{COMMANDS[command]}")


def _overview() -> str:
    lines = [f"  {command:<11}{_module(command).__doc__}" for command in COMMANDS]
    usage = "usage: attnlab [COMMAND] FLAGS, or python -m attnlab.main [COMMAND] FLAGS"
    more = "The default command is train. `attnlab COMMAND --help` lists a command's flags."
    return "\n".join([usage, "", *lines, "", more])


def _help(command: str, module: ModuleType, values: flags.FlagValues) -> str:
    actions = f" {'|'.join(module.ACTIONS)}" if hasattr(module, "ACTIONS") else ""
    lines = [f"usage: attnlab {command}{actions} FLAGS", "", str(module.__doc__), ""]
    for name in values:
        flag = values[name]
        default = "" if flag.default in (None, False, "") else f"={flag.default}"
        meaning = str(flag.help).partition(";\n")[0]  # absl appends to that of a repeatable flag
        lines += [f"  --{name}{default}", f"      {meaning}"]
    lines += ["  --debug", "      Show the traceback of an error."]
    if hasattr(module, "settings_help"):
        lines += ["", module.settings_help()]
    return "\n".join(lines)


def _take_overrides(arguments: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """Splits off `--config.KEY=VALUE` and `--config.KEY VALUE`. A key alone means true."""
    overrides, rest, waiting = {}, [], list(arguments)
    while waiting:
        argument = waiting.pop(0)
        if not argument.startswith(_OVERRIDE):
            rest.append(argument)
            continue
        key, equals, value = argument.removeprefix(_OVERRIDE).partition("=")
        if not equals:
            value = waiting.pop(0) if waiting and not waiting[0].startswith("--") else "True"
        overrides[key] = value
    return overrides, rest


def _take_action(command: str, actions: Sequence[str], arguments: list[str]) -> str:
    action = arguments.pop(0) if arguments else ""
    if action not in actions:
        hint = did_you_mean(action, actions)
        raise UserError(f"`attnlab {command}` must be followed by {'|'.join(actions)}.{hint}")
    return action


def _parse(command: str, values: flags.FlagValues, arguments: list[str]) -> None:
    see_help = f"`attnlab {command} --help` lists the flags."
    try:
        _, *unused = values(["attnlab", *arguments])
    except flags.UnrecognizedFlagError as error:
        name = error.flagname
        hint = did_you_mean(f"--{name}", [f"--{known}" for known in values])
        if "." in name and hasattr(_module(command), "settings_help"):
            hint = f" Did you mean {_OVERRIDE}{name}?"
        raise UserError(f"{command} has no flag --{name}.{hint} {see_help}") from None
    except flags.Error as error:
        raise UserError(f"{str(error).rstrip('.')}. {see_help}") from None
    if unused:
        raise UserError(
            f"Unexpected argument {unused[0]!r}. The command comes first, and then only flags, as "
            f"--name=value. {see_help}"
        )


def _dispatch(arguments: list[str]) -> None:
    named = bool(arguments) and not arguments[0].startswith("-")
    command = arguments.pop(0) if named else "train"
    wants_help = command == "help" or bool({"--help", "-h", "--helpfull"} & set(arguments))
    if wants_help and (command == "help" or not named):
        print(_overview())
        return
    module, values = _module(command), flags.FlagValues()
    module.define_flags(values)
    if wants_help:
        print(_help(command, module, values))
    elif hasattr(module, "settings_help"):
        actions = getattr(module, "ACTIONS", ())
        action = [_take_action(command, actions, arguments)] if actions else []
        overrides, arguments = _take_overrides(arguments)
        _parse(command, values, arguments)
        module.run(values, overrides, *action)
    else:
        _parse(command, values, arguments)
        module.run(values)


def main(arguments: Sequence[str]) -> int:
    """Runs a command, and returns its exit status."""
    others = [argument for argument in arguments if argument != "--debug"]
    return guarded(lambda: _dispatch(others), debug="--debug" in arguments)


def run() -> None:
    set_up_process()
    if status := main(sys.argv[1:]):
        cluster.leave_after_failure(status)
    sys.exit(status)


if __name__ == "__main__":
    run()
