"""`fsbench reproduce` and `fsbench analyse`."""

from typing import Any

import click

from fsbench.cli.shared import (
    echo_once,
    flag_for,
    flags,
    format_option,
    given,
    launch_options,
    notes_option,
    parse_analysis,
    scoring_options,
    setting_options,
)
from fsbench.cli.tables import cell_options, selected_cells, selection_options
from fsbench.report.style import Style


@click.command("reproduce")
@click.argument("name")
@click.option("--dry-run", is_flag=True, help="Say what is missing, how long it takes and what would differ.")
@click.option("--stand-ins", is_flag=True, help="Let other data and backbones take the place of the paper's.")
@click.option("--authors-checkpoints", is_flag=True, help="Score the authors' trained models, where they publish one.")
@flag_for("seeds", otherwise="0, or the paper's under --preset paper")
@flag_for("episodes", otherwise="the paper's")
@flags("max_ways", "max_support", "max_queries", "backbone_trained_on", "data", "skip_unreadable")
@setting_options
@launch_options
@format_option
@notes_option
def reproduce_command(
    name: str, dry_run: bool, stand_ins: bool, authors_checkpoints: bool, format_name: str, notes: str, **options: Any
) -> None:
    """Run the missing cells of a paper's table, and print it beside the published figures.

    `fsbench list tables` gives the names. Missing data leaves a marked gap, and stops nothing else.
    """
    from fsbench.papers.catalogue import find_suite
    from fsbench.papers.layout import paper_table
    from fsbench.papers.planning import plan_of
    from fsbench.papers.reproduction import Reproduction, Resolver

    suite = find_suite(name)
    reproduction = Reproduction(Resolver(suite, given(options), stand_ins, authors_checkpoints), downloads=not dry_run)
    if dry_run:
        return click.echo(plan_of(reproduction, format_name))
    figures, outcome = reproduction.run()
    echo_once(paper_table(suite, figures, format_name, style=Style(notes)))
    return outcome.raise_failures()


@click.group("analyse")
def analyse_command() -> None:
    """Accuracy by class, and the papers' analyses that are not tables of accuracy."""


@analyse_command.command()
@cell_options
@format_option
def classes(format_name: str, **selection: Any) -> None:
    """Each class's accuracy in the stored results, the worst first."""
    from fsbench.report.mistakes import class_accuracies

    click.echo(class_accuracies(selected_cells(format_name=format_name, **selection)).render(format_name))


@analyse_command.command()
@scoring_options
@click.option("--sets", type=click.IntRange(min=2), default=4, show_default=True, help="Support sets for each task.")
@format_option
def spread(sets: int, format_name: str, **options: Any) -> None:
    """One task's accuracy over several support sets (CMF Table 3).

    Here the defaults are 3 episodes, of 5 shots.
    """
    from fsbench.papers.cmf_analyses import spread

    click.echo(spread(parse_analysis(options, episodes=3), sets).render(format_name))


@analyse_command.command()
@scoring_options
@click.option("--components", type=click.IntRange(min=1), default=64, show_default=True, help="Dimensions after PCA.")
@format_option
def distances(components: int, format_name: str, **options: Any) -> None:
    """Mahalanobis distances within and between classes (CMF Table 5).

    It measures the images of the episodes. Here the defaults are azs-2 and 5 shots.
    """
    from fsbench.papers.cmf_analyses import distances

    click.echo(distances(parse_analysis(options, protocol="azs-2"), components).render(format_name))


@analyse_command.command()
@scoring_options
@format_option
def cost(format_name: str, **options: Any) -> None:
    """Each part's parameters and time, whole and stripped (CMF Table 6).

    Here the defaults are azs-2, for the stripped model, and 5 shots.
    """
    from fsbench.papers.cmf_analyses import cost

    click.echo(cost(parse_analysis(options, protocol="azs-2")).render(format_name))


@analyse_command.command()
@selection_options
@format_option
def matrix(format_name: str, **selection: Any) -> None:
    """Stored azs-2 scores by the fixed set's source and the tested dataset (CMF Table C.8).

    Make them with `fsbench run --protocol azs-2 --dataset A,B --fixed-from A,B`.
    """
    from fsbench.papers.azs import source_matrix

    click.echo(source_matrix(selected_cells(format_name=format_name, **selection)).render(format_name))


@analyse_command.command()
@selection_options
@format_option
def azs(format_name: str, **selection: Any) -> None:
    """What each method loses under the AZS protocols, paired, from stored results.

    Make them with `fsbench run --protocol standard,azs-1,azs-2 --fixed-seeds 0,1,2,3,4`.
    """
    from fsbench.papers.azs import protocol_losses

    click.echo(protocol_losses(selected_cells(format_name=format_name, **selection)).render(format_name))


@analyse_command.command()
@scoring_options
@click.option(
    "--share",
    type=click.FloatRange(0, 1),
    multiple=True,
    default=[0.25, 0.49],
    show_default=True,
    help="λ; may be repeated.",
)
@format_option
def mssim(share: tuple[float, ...], format_name: str, **options: Any) -> None:
    """How much of its two images a mixed query keeps (CAMeLU Table 9).

    --episodes counts the queries, which are made from the training data.
    """
    from fsbench.papers.camelu_analyses import mssim

    click.echo(mssim(parse_analysis(options), share).render(format_name))


@analyse_command.command()
@scoring_options
@format_option
def resources(format_name: str, **options: Any) -> None:
    """Time and memory of CAMeLU and PsCo, in training and in testing (CAMeLU Table 11)."""
    from fsbench.papers.camelu_analyses import resources

    click.echo(resources(parse_analysis(options)).render(format_name))
