"""The reference of the commands, from their own help."""

import inspect
import re
from collections.abc import Iterator

import click

from fsbench.cli.main import main

_MOSTLY = 12  # options that a command must share with `run` to be described by how it differs


def reference() -> str:
    """Each option is described once, under the first command that has it with that meaning."""
    described, parts = set[tuple[str, str | None]](), []
    commands = dict(sorted(_commands(main, "fsbench"), key=lambda found: found[0] != "fsbench run"))
    of_run = {_key(option): option for option in _options(commands["fsbench run"])}
    for name, command in commands.items():
        arguments = " ".join(command.collect_usage_pieces(click.Context(command))[1:])
        parts += [f"### `{name}`", f"`{name} {arguments}`" * bool(arguments), inspect.cleandoc(command.help or "")]
        own = {_key(option): option for option in _options(command)}
        known, lacking = [key for key in own if key in described], [key for key in of_run if key not in own]
        if len(lacking) < sum(key in of_run for key in known) >= _MOSTLY:
            others = [key for key in known if key not in of_run]
            absent = [key for key in lacking if key[0] not in {flag for flag, _ in own}]
            parts.append(
                "It takes `run`'s options"
                + f", without {_flags(absent)}" * bool(absent)
                + f"; and {_flags(others)}" * bool(others)
                + "."
            )
        elif known:
            parts.append(f"It takes {_flags(known)}.")
        if rows := [_row(option, command) for key, option in own.items() if key not in described]:
            parts.append("\n".join(["| Option | Meaning | Default |", "|---|---|---|", *rows]))
        described |= own.keys()
    return "\n\n".join(filter(None, parts))


def _commands(command: click.Command, name: str) -> Iterator[tuple[str, click.Command]]:
    if isinstance(command, click.Group):
        for word, inner in command.commands.items():
            yield from _commands(inner, f"{name} {word}")
    else:
        yield name, command


def _options(command: click.Command) -> list[click.Option]:
    return [parameter for parameter in command.params if isinstance(parameter, click.Option)]


def _key(option: click.Option) -> tuple[str, str | None]:
    return option.opts[0], option.help


def _flags(keys: list[tuple[str, str | None]]) -> str:
    return ", ".join(f"`{flag}`" for flag, _ in keys)


def _row(option: click.Option, command: click.Command) -> str:
    typed, text = option.get_help_record(click.Context(command)) or ("", "")
    meaning, _, extra = re.sub(r"\]  \[", "; ", text).partition("  [")
    default = re.search(r"default: (.*?)(; \S*x\S*|; required)?\]$", extra)
    return (
        "| "
        + " | ".join(part.replace("|", r"\|") for part in (f"`{typed}`", meaning, default[1] if default else ""))
        + " |"
    )
