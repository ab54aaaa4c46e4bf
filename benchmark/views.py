"""The table and the comparison of stored results, for the commands and for Python alike."""

from collections.abc import Sequence

from fsbench.core.errors import InputError
from fsbench.report.comparisons import Comparison
from fsbench.report.formats import render
from fsbench.report.style import FOR_PROGRAMS, Style
from fsbench.report.table import Layout
from fsbench.stats.comparison import compare
from fsbench.stats.selection import Folders, PathLike, select, side


def stored_table(
    format_name: str,
    ranks: bool,
    paper: str | None,
    over: str | None,
    results: PathLike | Sequence[PathLike],
    recursive: bool,
    style: Style,
    **facets: Sequence[str],
) -> str:
    folders = Folders.of(results, recursive)
    if paper is None:
        chosen = select(folders, **facets)
        if format_name in FOR_PROGRAMS:
            return render(chosen.records, format_name, Layout(ranks, over), style, chosen.elsewhere)
        return render(chosen.cells, format_name, Layout(ranks, over, chosen.datasets), style, chosen.advice)
    if ranks or any(facets.values()):
        raise InputError(
            "--paper sets the rows and columns, so it goes with no --method, --dataset, --split, --protocol, --shots "
            "or --ranks."
        )
    from fsbench.papers.catalogue import find_suite
    from fsbench.papers.layout import paper_table
    from fsbench.papers.matching import stored_figures

    suite = find_suite(paper)
    return paper_table(suite, stored_figures(suite, folders), format_name, over, style)


def stored_comparison(
    a: str,
    b: str,
    results: PathLike | Sequence[PathLike],
    recursive: bool,
    over: str | None,
    style: Style,
    **facets: Sequence[str],
) -> Comparison:
    folders = Folders.of(results, recursive)
    first, second = (side(spec, folders, **facets) for spec in (a, b))
    advice = list(dict.fromkeys([*first.advice, *second.advice]))
    return Comparison(*compare(first.current_records, second.current_records, over), advice, style)
