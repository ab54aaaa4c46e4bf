"""The README's and the manual's commands are run as they are written, but with `smoke` and two episodes."""

import re
import shlex
from itertools import product
from pathlib import Path

import click
import pytest
from huggingface_hub import constants

import fsbench
from fsbench.cli.main import main
from fsbench.study import Study
from helpers import PIXELS_SOURCE, REPOSITORY, cli, cli_rows, sweep, tiny_clip, write_catalogue_folders, write_folder

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]
TUTORIAL = REPOSITORY / "docs" / "tutorial.md"
SHRINKING = {"preset": ["--preset", "smoke"], "episodes": ["--episodes", "2"]}
TESTED_ELSEWHERE = re.compile(
    r"data get|--launcher slurm|--jobs|^torchrun|fsbench import|\.npz|--tune-on (cub|cifar-fs)"
)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def commands(page):
    return [line for block in blocks(page, "sh") for line in block.replace("\\\n", "").splitlines()]


def check_options(arguments):
    """The names of the command's parameters."""
    command = main
    while isinstance(command, click.Group):
        command, arguments = command.commands[arguments[0]], arguments[1:]
    command.make_context("fsbench", list(arguments))
    return {parameter.name for parameter in command.params}


@pytest.fixture
def users_files(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", constants.HF_HOME)
    monkeypatch.setenv("HOME", str(tmp_path))
    write_catalogue_folders("mini-imagenet", "cifar-fs", "cub", classes=10, per_class=11)
    for number, name in enumerate(["train-classes", "test-classes", "images", "examples"]):
        write_folder(Path("my", name), first_label=1000 + 10 * number)
    for part, name in product(("train", "test"), ("my/flowers", "my/pets")):
        write_folder(Path(name, part), per_class=20, first_label=2000 + 20 * len(name + part), names=list("abcde"))
    for name in ("flowers", "cifar-100"):
        Path(name).symlink_to("my/flowers")
    Path("scripts").symlink_to(REPOSITORY / "scripts")
    Path("my/unsorted").symlink_to("images/class1020")
    Path("my_method.py").write_text(PIXELS_SOURCE.replace("Pixels", "MyMethod"))
    for name, source in zip(
        ["pixels.py", "head.py", "tuned.py"], blocks(REPOSITORY / "docs" / "adding-a-method.md", "python"), strict=True
    ):
        Path(name).write_text(source)
    Path("results").mkdir()
    Path("results/reference").symlink_to(REPOSITORY / "results" / "reference")


def clip():
    return Path("clip") if Path("clip").exists() else tiny_clip(Path("clip"))


def run_commands(page):
    for line in commands(page):
        words = [str(Path(word).expanduser()) if word[0] == "~" else word for word in shlex.split(line, comments=True)]
        program = next((place for place, word in enumerate(words) if word in ("fsbench", "scripts/fsbench")), None)
        if program is None:
            assert (REPOSITORY / next(word for word in words if word.startswith("scripts/"))).is_file(), line
            continue
        arguments, output = (words[program + 1 : -2], words[-1]) if ">" in words else (words[program + 1 :], None)
        arguments = [str(clip()) if word.startswith("open_clip:") else word for word in arguments]
        parameters = check_options(arguments)
        if not TESTED_ELSEWHERE.search(line):
            result = cli(*arguments, *(word for name in SHRINKING.keys() & parameters for word in SHRINKING[name]))
            assert result.exit_code == 0, f"{line}\n{result.stderr}"
            if output:
                Path(output).write_text(result.stdout, encoding="utf-8")


@pytest.mark.parametrize(
    "page", sweep([page for page in PAGES if commands(page) and page != TUTORIAL]), ids=lambda page: page.name
)
def test_the_commands_run(page, users_files, request):
    if any("cache clear" in line for line in commands(page)):
        request.getfixturevalue("empty_cache")  # other workers are using the shared one
    run_commands(page)


@pytest.mark.sweep
def test_the_tutorial_goes_from_a_grid_to_a_table_and_a_figure(users_files):
    Path("study.toml").write_text(blocks(TUTORIAL, "toml")[0].replace("[100, 300]", "[1, 3]"))
    run_commands(TUTORIAL)
    tested, validated = (cli_rows("table", "--split", split) for split in ("test", "val"))
    assert len(commands(TUTORIAL)) == 3 and len({row["settings"] for row in validated}) == 6
    assert sorted((row["method"], row["seeds"]) for row in tested) == [
        (method, "3") for method in ("head", "ridge", "simpleshot") for _ in range(4)
    ]
    assert "Ours (tuned) &" in Path("table.tex").read_text(encoding="utf-8") and Path("shots.pdf").exists()


def test_the_example_study_file_is_valid():
    Path("study.toml").write_text(*blocks(REPOSITORY / "docs" / "studies.md", "toml"))
    assert len(list(Study.parse(config="study.toml").combinations())) == 4


def test_the_python_example_runs():
    (source,) = blocks(REPOSITORY / "docs" / "python.md", "python")
    names = {}
    exec(source.replace('fsbench.run("camelu",', 'fsbench.run("camelu", preset="smoke", episodes=2,'), names)
    assert len(names["table"]) == 8 and len(names["queries"]) == 8 * 2 * 25


def test_the_python_reference_has_every_public_name():
    page = (REPOSITORY / "docs" / "python.md").read_text()
    assert [name for name in fsbench.__all__ if not re.search(rf"^(\| )?`{name}\b", page, re.MULTILINE)] == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


def test_the_example_method_classifies_digits(users_files):
    (row,) = cli_rows("run", "--method", "pixels.py:Pixels", "--dataset", "digits", "--shots", 5, "--episodes", 20)
    assert float(row["accuracy"]) > 80 and row["leakage"] == "clean"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_classifier_example_runs(users_files):
    (source,) = blocks(REPOSITORY / "docs" / "classifying.md", "python")
    names = {}
    exec(source, names)
    assert len(names["answers"]) == 12 and len(names["model"].classes) == 6
