"""The entry point. Subcommands import their work when they run, which keeps `--help` quick."""

import atexit
import gc
import io
import shlex
import sys
import warnings
from typing import Any

import click

from fsbench.cli.checking import audit_command, check_command
from fsbench.cli.data import data_command, episodes_command, import_command
from fsbench.cli.listing import cache_command, list_command
from fsbench.cli.papers import analyse_command, reproduce_command
from fsbench.cli.plotting import plot_command
from fsbench.cli.running import predict_command, run_command, strip_command, train_command, tune_command
from fsbench.cli.tables import compare_command, table_command, upgrade_command
from fsbench.core.errors import FailedJobsError, FsbenchError
from fsbench.core.files import reporting_full_disk
from fsbench.core.log import log_to_stderr, logger
from fsbench.core.processes import reuse_freed_memory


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


class _BadInput(click.ClickException):
    exit_code = 2


class _Commands(click.Group):
    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, arguments = super().resolve_command(ctx, args)
        if command:
            warn_of_repeats(command, arguments)
        return name, command, arguments

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with log_to_stderr(), reporting_full_disk("the output"):
                return super().invoke(ctx)
        except FailedJobsError as error:
            raise (click.ClickException if error.has_crash else _BadInput)(str(error)) from error
        except FsbenchError as error:
            raise _BadInput(str(error)) from error
        except KeyboardInterrupt:
            click.echo("\nInterrupted. The same command continues from what was finished.", err=True)
            ctx.exit(130)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="fsbench")
def main() -> None:
    """Compare few-shot image classifiers on the same episodes.

    Start with: fsbench run --method camelu --shots 1,5
    """
    reuse_freed_memory()
    gc.set_threshold(20_000)  # or importing torch would search its objects for garbage again and again
    atexit.register(gc.freeze)  # a last collection of torch's objects would take a sixth of a short run
    warnings.filterwarnings("ignore", module=r"PIL\.")  # of damaged metadata, which name no file
    # Tables hold ±, † and ‡, which a redirected stream's default encoding may lack.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")


for command in (
    run_command,
    tune_command,
    train_command,
    strip_command,
    predict_command,
    table_command,
    compare_command,
    reproduce_command,
    check_command,
    audit_command,
    analyse_command,
    plot_command,
    data_command,
    episodes_command,
    import_command,
    list_command,
    cache_command,
    upgrade_command,
):
    main.add_command(command)
