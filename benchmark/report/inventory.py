"""The text of `fsbench list`."""

from collections.abc import Sequence
from typing import Any

from fsbench.datasets.catalogue import CATALOGUE, SPLITS, Kind
from fsbench.datasets.loading import DatasetLoader
from fsbench.datasets.sources import sources_of
from fsbench.methods.api import registry
from fsbench.methods.api.registry import MethodSpec
from fsbench.methods.api.settings import PRESETS
from fsbench.methods.backbones.sources import PRESET_BACKBONES, SCORED_ON, SUGGESTED
from fsbench.report.sheet import Field, Heading, Line, Sheet
from fsbench.report.text import as_text, fill


def listing(
    headings: Sequence[str], rows: Sequence[Sequence[object]], notes: Sequence[str] = (), indent: str = ""
) -> str:
    lines = [Line([Field(str(value)) for value in row]) for row in rows]
    return as_text(Sheet(list(map(Heading, headings)), lines), notes, indent=indent)


def method_overview() -> str:
    rows = []
    for name in registry.BUILT_IN:
        spec = registry.find(name)
        training = ("supervised" if spec.declared.supervised else "unsupervised") if spec.trains else "none"
        rows.append([name, training, "yes" if spec.paper_traits().transductive else "no", spec.summary])
    # Loading an outside method would run its imports, torch among them.
    outside = [name for name in registry.method_names() if name not in registry.BUILT_IN]
    rows += [[name, "", "", f"From another package; see `fsbench list methods {name}`."] for name in outside]
    return listing(["Method", "Training", "Transductive", "Idea"], rows)


def describe_methods(name: str | None) -> str:
    if name:
        return "\n\n".join(_describe(method, every_setting=True) for method in registry.resolve(name))
    details = [_describe(registry.find(name), every_setting=False) for name in registry.BUILT_IN]
    return "\n\n".join([method_overview(), *details])


def datasets(data_folder: str | None) -> str:
    loader = DatasetLoader(data_folder)
    rows = []
    for entry in CATALOGUE.values():
        classes = "/".join(str(len(entry.official["classes"][split])) for split in SPLITS) if entry.official else ""
        place = (
            "embedded"
            if entry.embedded
            else "found"
            if loader.locate(entry)
            else "by hand"
            if sources_of(entry.name)[0].steps
            else "data get"
        )
        rows.append([entry.name, classes, place, entry.summary])
    return listing(["Dataset", "Train/val/test classes", "Data", "Content"], rows)


def backbones() -> str:
    rows = [
        [
            one.name,
            one.image_size,
            one.megabytes,
            one.images_a_second,
            *(f"{score:.1f}" for score in one.scores),
            one.trained_on,
        ]
        for one in SUGGESTED
    ]
    headers = ["--backbone", "Px", "MB", "Images/s", *SCORED_ON.values(), "Trained on"]
    defaults = ", ".join(f"{preset} {name} at {size}" for preset, (name, size) in PRESET_BACKBONES.items())
    notes = [
        "Scores are the control's, SimpleShot, at 5 ways and 1 shot, where chance is 20. ImageNet-1k has classes "
        "related to the flowers and the aircraft, and the web data has no class list. Speeds are on 2 CPU cores.",
        *(
            f"{one.name} runs with OpenAI's QuickGELU. Its scores here are those of {one.name}{one.scored_with}."
            for one in SUGGESTED
            if one.scored_with
        ),
        *(f"{one.name} needs `pip install {one.extra}`." for one in SUGGESTED if one.extra),
        f"The presets' defaults, on squashed images, with their pixels: {defaults}.",
        "--backbone also takes any timm name, a repository (OWNER/NAME), open_clip:MODEL/TAG, a folder, FILE or "
        "ARCHITECTURE:FILE.",
    ]
    return listing(headers, rows, notes)


def _describe(method: MethodSpec, every_setting: bool) -> str:
    lines = [fill(f"{method.name}: {method.declared.citation or method.summary}")]
    lines += [fill(f"- {text}", "  ") for text in method.declared.departures]
    kinds: list[Kind] = ["photos", "characters"] if method.declared.character_presets else ["photos"]
    for kind in kinds:
        lines += _preset_table(f"Setting for {kind}" if len(kinds) > 1 else "Setting", method, kind, every_setting)
    for switch, variant in method.variants.items():
        if variant.declared.presets != method.declared.presets:
            lines += _preset_table(f"With {switch}=true", variant, "photos", False)
    return "\n".join(lines)


def _preset_table(heading: str, method: MethodSpec, kind: Kind, every_setting: bool) -> list[str]:
    columns = [_values(method, preset, kind) for preset in reversed(PRESETS)]
    rows = [
        [key, paper, *("=" if column[key] == paper else column[key] for column in columns[1:])]
        for key, paper in columns[0].items()
        if every_setting or any(column[key] != paper for column in columns)
    ]
    return ["", listing([heading, *reversed(PRESETS)], rows, indent="  ")] if rows else []


def _values(method: MethodSpec, preset: str, kind: Kind) -> dict[str, str]:
    changed, image_size = method.preset_values(preset, kind)
    inputs: dict[str, Any] = {"--image-size": image_size}
    if method.runs_on_backbone:
        inputs["--backbone"], inputs["--image-size"] = PRESET_BACKBONES[preset]
    if method.paper_traits().adapts_backbone:
        inputs["--backbone"] = PRESET_BACKBONES[preset][0] if preset != "paper" else "the authors' ResNet-18"
    values = inputs | method.to_json(method.settings(changed))
    return {key: ",".join(map(str, value)) if isinstance(value, list) else str(value) for key, value in values.items()}
