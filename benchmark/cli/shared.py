"""Options that several subcommands have."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from fsbench.core.distributed import is_main_process
from fsbench.core.names import canonical

if TYPE_CHECKING:
    from fsbench.plan.options import Options

Decorator = Callable[[Callable[..., None]], Callable[..., None]]


def parse(options: dict[str, Any], **defaults: Any) -> "Options":
    """Defaults live in `Options.parse`, which Python callers share, unless a command has `defaults` of its own."""
    from fsbench.plan.options import Options

    return Options.parse(**(defaults | given(options)))


def given(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value not in (None, ())}


def parse_analysis(options: dict[str, Any], **defaults: Any) -> "Options":
    """An analysis takes one number of shots, and no control."""
    is_fixed = canonical(options["sampler"] or "fixed") == "fixed" and not options.get("episodes_from")
    return parse(options, no_control=True, shots=5 if is_fixed else None, **defaults)


def echo_once(text: object) -> None:
    """Under torchrun, every process has the outcome, and one prints it."""
    if is_main_process():
        click.echo(text)


def together(*options: Decorator) -> Decorator:
    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


format_option = click.option(
    "--format",
    "format_name",
    type=click.Choice(["text", "markdown", "latex", "csv", "json", "html"], case_sensitive=False),
    default="text",
    show_default=True,
    help="How to print the table.",
)
results_option = click.option(
    "--results", metavar="DIR", default="results", show_default=True, help="The folder of result files."
)
data_option = click.option("--data", metavar="DIR", help="Where catalogue datasets are.  [default: $FSBENCH_DATA]")
device_option = click.option("--device", metavar="NAME", help="auto, cpu, cuda, cuda:N or mps.  [default: auto]")
overwrite_option = click.option("--overwrite", is_flag=True, help="Let --output replace a file.")
checkpoint_option = click.option("--checkpoint", metavar="FILE", help="Use these weights and train nothing.")

ways_option = click.option("--ways", metavar="N", help="Classes in an episode.  [default: 5]")
skip_option = click.option("--skip-unreadable", is_flag=True, help="Go on without broken and missing files.")
class_split_options = together(
    click.option(
        "--class-split", metavar="T,V,T", help="Divide a folder's classes into train, val and test, as in 60,20,20."
    ),
    click.option("--class-split-seed", metavar="S", help="Chooses that division.  [default: 0]"),
)
data_options = together(data_option, class_split_options, skip_option)
backbone_declaration = click.option(
    "--backbone-trained-on",
    metavar="A,B",
    multiple=True,
    help="Declare your backbone's training data: names, paths or `nothing`.",
)
declaration_options = together(
    backbone_declaration,
    click.option(
        "--checkpoint-trained-on", metavar="A,B", multiple=True, help="Likewise for a checkpoint from other code."
    ),
)
setting_options = together(
    click.option("--preset", metavar="NAME", help="smoke, quick, small or paper.  [default: quick]"),
    click.option(
        "--backbone",
        metavar="NAME|FILE",
        help="The frozen extractor: a timm name, facebook/dinov2-small, FILE or ARCHITECTURE:FILE.",
    ),
    click.option("--image-size", metavar="N", help="The side that images are squashed to."),
    click.option(
        "--set", metavar="KEY=VALUE", multiple=True, help="Change a setting; METHOD.KEY changes it for one method."
    ),
    device_option,
)
method_options = together(
    click.option(
        "--train-on", metavar="A,B", multiple=True, help="Training data.  [default: the first dataset's train classes]"
    ),
    setting_options,
)
model_options = together(ways_option, method_options, data_options)
fixed_set_options = together(
    click.option(
        "--fixed-from",
        metavar="DATASET|noise",
        multiple=True,
        help="The source of azs-2's fixed set.  [default: the first training dataset]",
    ),
    click.option("--fixed-size", metavar="N", help="Images in a fixed set.  [default: 25]"),
)
dataset_options = together(
    click.option(
        "--dataset",
        metavar="A,B",
        multiple=True,
        help="Catalogue names, or paths.  [default: glyphs,digits]",
    ),
    click.option("--split", metavar="NAME", help="train, val or test.  [default: test]"),
)
limit_options = together(
    click.option("--max-ways", metavar="N", help="The meta-dataset sampler's most ways.  [default: 50]"),
    click.option("--max-support", metavar="N", help="Its most support images.  [default: 500]"),
    click.option("--max-queries", metavar="N", help="Its most queries a class.  [default: 10]"),
)
episode_options = together(
    dataset_options,
    click.option("--shots", metavar="K,K", multiple=True, help="Support images a class.  [default: 1,5]"),
    click.option("--queries", metavar="N", help="Queries a class.  [default: 5]"),
    click.option("--episodes", metavar="N", help="Episodes a cell.  [default: 500]"),
    click.option("--episode-seed", metavar="S", help="Chooses the episodes.  [default: 0]"),
    click.option("--sampler", metavar="NAME", help="fixed, or meta-dataset to vary ways and shots.  [default: fixed]"),
    limit_options,
)
launch_options = together(
    click.option("--jobs", metavar="N", help="Processes at a time.  [default: 1 here, and no limit under Slurm]"),
    click.option("--launcher", metavar="NAME", help="local or slurm.  [default: local]"),
    click.option("--slurm", metavar="KEY=VALUE", multiple=True, help="An option of sbatch, such as partition=gpu."),
)
scoring_options = together(
    click.option("--method", metavar="A,B", multiple=True, required=True, help="Names, `all`, or file.py:Class."),
    episode_options,
    click.option("--episodes-from", metavar="FILE", help="Score the episodes in this CSV file."),
    click.option(
        "--seeds", metavar="S,S", multiple=True, help="Training runs, all scored on the same episodes.  [default: 0]"
    ),
    click.option("--protocol", metavar="A,B", multiple=True, help="standard, azs-1 or azs-2.  [default: standard]"),
    fixed_set_options,
    click.option("--fixed-seeds", metavar="S,S", multiple=True, help="A fixed set is drawn for each.  [default: 0]"),
    model_options,
    checkpoint_option,
    declaration_options,
)
