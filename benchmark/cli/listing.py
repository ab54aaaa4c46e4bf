"""`fsbench list` and `fsbench cache`: what is on offer, and what is kept."""

import sys

import click

from fsbench.cli.shared import flags, format_option
from fsbench.core.errors import InputError
from fsbench.core.names import choose


@click.command("list")
@click.argument(
    "topic", type=click.Choice(["methods", "datasets", "backbones", "tables"], case_sensitive=False), required=False
)
@click.argument("name", required=False)
@flags("data")
def list_command(topic: str | None, name: str | None, data: str | None) -> None:
    """Show the methods, datasets, backbones and papers' tables on offer.

    `list methods` adds where each preset departs from the paper, and `list methods NAME` shows
    every setting of one method.
    """
    from fsbench.report import inventory

    if name and topic != "methods":
        raise InputError("Only `fsbench list methods` takes a name.")
    sections = {
        "methods": lambda: inventory.describe_methods(name) if topic else inventory.method_overview(),
        "datasets": lambda: inventory.datasets(data),
        "backbones": inventory.backbones,
        "tables": _tables,
    }
    click.echo("\n\n".join(section() for key, section in sections.items() if topic in (None, key)))


def _tables() -> str:
    from fsbench.papers.catalogue import all_suites
    from fsbench.report.inventory import listing

    return listing(["Table", "Content"], [[", ".join((one.name, *one.aliases)), one.title] for one in all_suites()])


@click.command("cache")
@click.argument("action", type=click.Choice(["show", "clear"], case_sensitive=False), default="show")
@click.argument("kinds", nargs=-1)
@click.option("--yes", is_flag=True, help="Do not ask before removing trained models.")
@format_option
def cache_command(action: str, kinds: tuple[str, ...], yes: bool, format_name: str) -> None:
    """Show what the cache holds, or clear it: all of it, or only some KINDS.

    Everything in the cache can be computed again. Results are not in it.
    """
    from fsbench.core import cache
    from fsbench.core.cache import cache_root
    from fsbench.report.writing import RecordTable

    named = [choose("kind", kind, cache.KINDS) for listed in kinds for kind in listed.split(",")]
    usage = {kind: cache.usage(kind) for kind in named or cache.KINDS}
    total = f"{sum(size for _, size in usage.values()) / 1e6:,.1f} MB"
    if action == "show":
        records = [
            {"kind": kind, "files": files, "MB": size / 1e6, "content": cache.KINDS[kind][1]}
            for kind, (files, size) in usage.items()
        ]
        return click.echo(
            RecordTable(records, [f"{total} in {cache_root()}. FSBENCH_CACHE moves it."]).render(format_name)
        )
    cache.require_idle()
    if not yes and any(usage[kind][0] for kind in cache.COSTLY_KINDS if kind in usage):
        if not sys.stdin.isatty():
            raise InputError("This would remove trained models, and there is no terminal to ask in. Add --yes.")
        click.confirm("Trained models will have to be trained again. Go on?", abort=True, err=True)
    cache.clear(usage)
    return click.echo(f"Removed {total} from {cache_root()}.")
