"""The command line: picks the command, parses its flags, and turns a mistake into one message."""

import importlib
import sys
from collections.abc import Sequence

from absl import flags

from attnlab.commands import cluster
from attnlab.commands.flags import COMMANDS, Command
from attnlab.errors import UserError, did_you_mean
from attnlab.runtime.process import guarded, set_up_process

_OVERRIDE = "--config."


def _overview() -> str:
    lines = [f"  {name:<11}{command.purpose}" for name, command in COMMANDS.items()]
    usage = "usage: attnlab [COMMAND] FLAGS, or python -m attnlab.main [COMMAND] FLAGS"
    more = "The default command is train. `attnlab COMMAND --help` lists a command's flags."
    return "\n".join([usage, "", *lines, "", more])


def _help(name: str, command: Command) -> str:
    actions = f" {'|'.join(command.actions)}" if command.actions else ""
    lines = [f"usage: attnlab {name}{actions} FLAGS", "", command.purpose, ""]
    for flag in command.flags:
        default = f"={flag.default}" if flag.default else ""
        lines += [f"  --{flag.name}{default}", f"      {flag.meaning}"]
    lines += ["  --debug", "      Show the traceback of an error."]
    if command.settings:
        lines += ["", command.settings]
    if command.lists_settings:
        from attnlab.models.build import all_settings  # this imports JAX

        for key, setting in all_settings().items():
            lines += [f"  {key} = {setting.default!r}", f"      {setting.describe()}"]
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


def _pop_action(name: str, actions: Sequence[str], arguments: list[str]) -> str:
    """Removes and returns the word after a command such as `tpu`, which says what to do."""
    action = arguments.pop(0) if arguments else ""
    if action not in actions:
        hint = did_you_mean(action, actions)
        raise UserError(f"`attnlab {name}` must be followed by {'|'.join(actions)}.{hint}")
    return action


def _parse(name: str, command: Command, arguments: list[str]) -> flags.FlagValues:
    values, see_help = flags.FlagValues(), f"`attnlab {name} --help` lists the flags."
    for flag in command.flags:
        flag.define(values)
    try:
        _, *unused = values(["attnlab", *arguments])
    except flags.UnrecognizedFlagError as error:
        hint = did_you_mean(f"--{error.flagname}", [f"--{known}" for known in values])
        if "." in error.flagname and command.settings:
            hint = f" Did you mean {_OVERRIDE}{error.flagname}?"
        raise UserError(f"{name} has no flag --{error.flagname}.{hint} {see_help}") from None
    except flags.Error as error:
        raise UserError(f"{str(error).rstrip('.')}. {see_help}") from None
    if unused:
        raise UserError(
            f"Unexpected argument {unused[0]!r}. The command comes first, and then only flags, as "
            f"--name=value. {see_help}"
        )
    for flag in reversed(command.flags):
        if flag.if_missing and not values[flag.name].value:
            raise UserError(flag.if_missing)
    return values


def _dispatch(arguments: list[str]) -> None:
    is_named = bool(arguments) and not arguments[0].startswith("-")
    name = arguments.pop(0) if is_named else "train"
    wants_help = bool({"--help", "-h", "--helpfull"} & set(arguments))
    if name == "help" or (wants_help and not is_named):
        print(_overview())
        return
    if not (command := COMMANDS.get(name)):
        raise UserError(
            f"There is no command {name!r}.{did_you_mean(name, COMMANDS)} "
            f"The commands are {', '.join(COMMANDS)}."
        )
    if wants_help:
        print(_help(name, command))
        return
    further: list[object] = []  # further arguments for the `run` of the command's module
    if command.actions:
        further.append(_pop_action(name, command.actions, arguments))
    if command.settings:
        overrides, arguments = _take_overrides(arguments)
        further.insert(0, overrides)
    values = _parse(name, command, arguments)
    importlib.import_module(f"attnlab.commands.{command.module or name}").run(values, *further)


def main(arguments: Sequence[str]) -> int:
    """Runs a command, and returns its exit status."""
    others = [argument for argument in arguments if argument != "--debug"]
    return guarded(lambda: _dispatch(others), debug="--debug" in arguments)


def run() -> None:
    """Is the program's entry point: sets the process up, runs the command and exits."""
    set_up_process()
    if status := main(sys.argv[1:]):
        cluster.leave_after_failure(status)
    sys.exit(status)


if __name__ == "__main__":
    run()
