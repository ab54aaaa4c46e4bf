"""The flags that several subcommands have, made from the options' declarations."""

from collections.abc import Callable, Mapping
from typing import Any

import click
from click.core import ParameterSource
from pydantic.fields import FieldInfo

from fsbench.core.device import computing_in
from fsbench.core.distributed import is_main_process
from fsbench.core.log import quietly
from fsbench.core.names import canonical
from fsbench.datasets.samplers.fixed import FixedSampler
from fsbench.options import (
    DataOptions,
    EpisodeOptions,
    ExecutionOptions,
    ModelOptions,
    OptionGroup,
    Options,
    flag,
    flag_of,
)
from fsbench.report.style import FORMATS
from fsbench.study import STUDY_FIELDS, Study

Decorator = Callable[[Callable[..., None]], Callable[..., None]]


def parse(options: dict[str, Any], **defaults: Any) -> Options:
    """`defaults` are a command's own, where they differ from `fsbench.run`'s."""
    source = click.get_current_context().get_parameter_source
    unless_typed = {name: value for name, value in defaults.items() if source(name) is ParameterSource.DEFAULT}
    parsed = Options.parse(**(defaults | given(options) | unless_typed))
    if parsed.precision:  # for the analyses that reach into a method's parts
        click.get_current_context().with_resource(computing_in(parsed.precision))
    return parsed


def parse_study(options: dict[str, Any]) -> Study:
    """A flag that was not typed leaves its value to the study file."""
    context = click.get_current_context()
    typed = {
        key: value for key, value in options.items() if context.get_parameter_source(key) is not ParameterSource.DEFAULT
    }
    context.with_resource(quietly(options["quiet"]))
    if not typed.keys() & {"method", "config"}:
        raise click.UsageError("Missing option '--method'.")
    study = Study.parse(**typed)
    context.with_resource(quietly(study.options.quiet))
    return study


def given(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value not in (None, ())}


def parse_analysis(options: dict[str, Any], **defaults: Any) -> Options:
    """An analysis takes one number of shots, and no control."""
    takes_shots = canonical(options["sampler"]) == FixedSampler.name and not options.get("episodes_from")
    return parse(options, no_control=True, shots=5 if takes_shots else None, **defaults)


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


def flag_for(keyword: str, among: Mapping[str, FieldInfo] = Options.model_fields, **changes: Any) -> Decorator:
    """`changes` are arguments of `click.option`; `otherwise` is the default that the help shows."""
    declared, own = flag_of(among[keyword]), None if among[keyword].default == () else among[keyword].default
    default = changes.pop("otherwise", declared.otherwise if own is None else own)
    if not declared.metavar:
        return click.option(flag(keyword), is_flag=True, help=declared.help, **changes)
    arguments: dict[str, Any] = {"metavar": declared.metavar, "multiple": declared.repeatable}
    arguments["help"] = declared.help + ("" if default is None else f"  [default: {default}]")
    arguments["default"] = None if declared.repeatable else own
    return click.option(flag(keyword), **arguments | changes)


def flags(*keywords: str) -> Decorator:
    return together(*map(flag_for, keywords))


def group_flags(group: type[OptionGroup], without: str = "") -> Decorator:
    return flags(*(keyword for keyword in group.model_fields if keyword not in without.split()))


format_option = click.option(
    "--format",
    "format_name",
    type=click.Choice(FORMATS, case_sensitive=False),
    default="text",
    show_default=True,
    help="How to print the table.",
)
notes_option = click.option(
    "--notes",
    type=click.Choice(["few", "all", "none"], case_sensitive=False),
    default="few",
    show_default=True,
    help="The notes that a reader needs, every detail, or only the legend.",
)
over_option = click.option(
    "--over",
    type=click.Choice(["episodes", "images", "classes"], case_sensitive=False),
    help="What intervals and tests hold for: these same images, new images of these classes, or new classes.  "
    "[default: images; episodes in a paper's table]",
)
overwrite_option = click.option("--overwrite", is_flag=True, help="Replace the file if it exists.")
method_option = flag_for("method", required=True)
quiet_option = flag_for(
    "quiet", expose_value=False, callback=lambda context, _, is_quiet: context.with_resource(quietly(is_quiet))
)

setting_options = together(
    flags("preset", "backbone", "weights_key", "preprocess", "image_size", "pixel_mean", "pixel_std"),
    flags("precision", "set", "device"),
    quiet_option,
)
model_options = together(flags("ways", "train_on"), setting_options, group_flags(DataOptions))
episode_options = group_flags(EpisodeOptions, "ways episodes_from protocol fixed_from fixed_size fixed_seeds")
launch_options = group_flags(ExecutionOptions, "device quiet")
scoring_options = together(
    method_option,
    group_flags(EpisodeOptions),
    group_flags(ModelOptions, "method no_control tune_on"),
    group_flags(DataOptions),
    flags("device"),
    quiet_option,
)
study_options = together(
    *(flag_for(keyword, STUDY_FIELDS) for keyword in dict.fromkeys(["method", "config", "grid", *STUDY_FIELDS])),
    click.option("--dry-run", is_flag=True, help="Count the cells and the trainings, and run nothing."),
)
