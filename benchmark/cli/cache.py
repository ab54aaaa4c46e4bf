"""`fsbench cache`."""

import sys

import click

from fsbench.cli.shared import format_option
from fsbench.core.errors import InputError
from fsbench.core.names import choose


@click.command("cache")
@click.argument("action", type=click.Choice(["show", "clear"], case_sensitive=False), default="show")
@click.argument("kinds", nargs=-1)
@click.option("--yes", is_flag=True, help="Do not ask before removing trained models.")
@format_option
def cache_command(action: str, kinds: tuple[str, ...], yes: bool, format_name: str) -> None:
    """Show what the cache holds, or clear it: all of it, or only some KINDS.

    Everything in the cache can be computed again. Results are not in it.
    """
    from fsbench.core import housekeeping
    from fsbench.core.cache import cache_root
    from fsbench.report.record_table import RecordTable

    named = [choose("kind", kind, housekeeping.KINDS) for listed in kinds for kind in listed.split(",")]
    usage = {kind: housekeeping.usage(kind) for kind in named or housekeeping.KINDS}
    total = f"{sum(size for _, size in usage.values()) / 1e6:,.1f} MB"
    if action == "show":
        records = [
            {"kind": kind, "files": files, "MB": size / 1e6, "content": housekeeping.KINDS[kind][1]}
            for kind, (files, size) in usage.items()
        ]
        return click.echo(
            RecordTable(records, [f"{total} in {cache_root()}. FSBENCH_CACHE moves it."]).render(format_name)
        )
    housekeeping.require_idle()
    if not yes and any(usage[kind][0] for kind in housekeeping.COSTLY_KINDS if kind in usage):
        if not sys.stdin.isatty():
            raise InputError("This would remove trained models, and there is no terminal to ask in. Add --yes.")
        click.confirm("Trained models will have to be trained again. Go on?", abort=True, err=True)
    housekeeping.clear(usage)
    return click.echo(f"Removed {total} from {cache_root()}.")
