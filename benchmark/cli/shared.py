"""Options that several subcommands have."""

import click

format_option = click.option(
    "--format",
    "format_name",
    type=click.Choice(["text", "markdown", "latex", "csv", "json"], case_sensitive=False),
    default="text",
    show_default=True,
    help="How to print the table.",
)
results_option = click.option(
    "--results", metavar="DIR", default="results", show_default=True, help="The folder of result files."
)
data_option = click.option("--data", metavar="DIR", help="Where catalogue datasets are.  [default: $FSBENCH_DATA]")
