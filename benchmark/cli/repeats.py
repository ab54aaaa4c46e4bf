"""Warning of a flag that is given twice, where only its last value counts."""

import shlex

import click

from fsbench.core.log import logger


def warn_of_repeats(command: click.Command, arguments: list[str]) -> None:
    while isinstance(command, click.Group) and arguments and arguments[0] in command.commands:
        command, arguments = command.commands[arguments[0]], arguments[1:]
    options = [one for one in command.params if isinstance(one, click.Option)]
    # click keeps only the last value, so the line is read again by a command that keeps them all.
    twins: list[click.Parameter] = [
        click.Option([*one.opts, str(one.name)], is_flag=one.is_flag or None, multiple=not one.is_flag)
        for one in options
    ]
    reader = click.Command(command.name, params=twins, add_help_option=False)
    lenient = {"resilient_parsing": True, "ignore_unknown_options": True, "allow_extra_args": True}
    typed = reader.make_context(command.name, list(arguments), None, **lenient).params
    for option in options:
        values: list[str] = [] if option.is_flag or option.multiple else list(typed.get(str(option.name)) or ())
        if len(set(values)) > 1:
            flag, takes_list = option.opts[0], (option.metavar or "").count(",") == 1 and option.name != "pixel_range"
            listed = shlex.quote(",".join(dict.fromkeys(values)))
            remedy = f"For all of them, write {flag} {listed}." if takes_list else "It takes one value here."
            logger.warning(f"{flag} is given {len(values)} times, and only the last, {values[-1]}, counts. {remedy}")
