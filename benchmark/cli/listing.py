"""`fsbench list`."""

import click

from fsbench.cli.shared import flags
from fsbench.core.errors import InputError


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
    from fsbench.report.inventory import listing
    from fsbench.suites.catalogue import all_suites

    return listing(["Table", "Content"], [[", ".join((one.name, *one.aliases)), one.title] for one in all_suites()])
