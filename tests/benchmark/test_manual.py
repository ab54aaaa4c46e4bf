"""The README's and the manual's commands are run as they are written, but with `smoke` and two episodes."""

import re
import shlex
import shutil
import subprocess
import sys
from itertools import product
from pathlib import Path

import click
import numpy as np
import pytest
from huggingface_hub import constants

import fsbench
from fsbench.cli.main import main
from fsbench.datasets.catalogue import CATALOGUE
from fsbench.study import Study
from helpers import (
    PIXELS_SOURCE,
    REPOSITORY,
    Pixels,
    cli,
    cli_rows,
    sweep,
    tiny_clip,
    write_catalogue_folders,
    write_folder,
)

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]
TUTORIAL = REPOSITORY / "docs" / "tutorial.md"
WRITING = REPOSITORY / "docs" / "adding-a-method.md"
SHRINKING = {"preset": ["--preset", "smoke"], "episodes": ["--episodes", "2"]}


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
    for name in ("aircraft", "meta-inat"):  # so that `data get` has nothing to fetch, and `reproduce` little to score
        write_folder(Path("data", name), names=CATALOGUE[name].official["classes"]["test"][:1], per_class=1)
    for name, split in (("traffic-sign", "test"), ("cifar-fs", "val")):
        names = [one.replace("/", "_") for one in CATALOGUE[name].official["classes"][split][:5]]
        write_folder(Path("data", name), names=names, per_class=20, first_label=500 + len(name))
    for number, name in enumerate(["train-classes", "test-classes", "images", "examples"]):
        write_folder(Path("my", name), first_label=1000 + 10 * number)
    for part, name in product(("train", "test"), ("my/flowers", "my/pets")):
        write_folder(Path(name, part), per_class=20, first_label=2000 + 20 * len(name + part), names=list("abcde"))
    for name in ("flowers", "cifar-100"):
        Path(name).symlink_to("my/flowers")
    Path("scripts").symlink_to(REPOSITORY / "scripts")
    Path("my/unsorted").symlink_to("images/class1020")
    Path("my_method.py").write_text(PIXELS_SOURCE.replace("Pixels", "MyMethod"))
    for name, source in zip(["pixels.py", "head.py", "tuned.py"], blocks(WRITING, "python"), strict=False):
        Path(name).write_text(source)
    images = [path.relative_to("my/images").as_posix() for path in Path("my/images").glob("*/*")]
    for seed, name in enumerate(["jax.npz", "onnx.npz"]):
        np.savez(name, image=images, features=np.random.default_rng(seed).normal(size=(len(images), 8)))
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
        parameters = check_options(arguments) - ({"preset"} if arguments[:2] == ["data", "get"] else set())
        arguments += [word for name in SHRINKING.keys() & parameters for word in SHRINKING[name]]
        arguments += ["--dry-run"] * ("slurm" in words)
        arguments += ["--set", "steps=1", "--shots", "1", "--queries", "2"] * ("finetune-backbone" in words)
        if words[0] == "torchrun":
            subprocess.run(
                [sys.executable, "-m", "torch.distributed.run", *words[1 : program + 1], *arguments], check=True
            )
            continue
        result = cli(*arguments)
        assert result.exit_code == 0, f"{line}\n{result.stderr}"
        if output:
            Path(output).write_text(result.stdout, encoding="utf-8")


@pytest.mark.parametrize(
    "page", sweep([page for page in PAGES if commands(page) and page != TUTORIAL]), ids=lambda page: page.name
)
def test_the_commands_run(page, users_files, request):
    if any("cache clear" in line for line in commands(page)):
        request.getfixturevalue("empty_cache")  # other workers are using the shared one
    if page == WRITING:
        source = blocks(page, "python")[-1].replace("episodes=600", "episodes=2")
        exec(source, {"my_classifier": Pixels().predict})
    run_commands(page)


@pytest.mark.sweep
def test_the_tutorial_goes_from_a_folder_to_a_paper_that_compiles(users_files):
    Path("study.toml").write_text(blocks(TUTORIAL, "toml")[0].replace("[100, 300]", "[1, 3]"))
    run_commands(TUTORIAL)
    assert len({row["settings"] for row in cli_rows("table", "--split", "val")}) == 6
    assert "Ours (tuned) &" in Path("table.tex").read_text(encoding="utf-8")
    assert Path("ablation.tex").read_text(encoding="utf-8").count("Ours & ") == 6
    if shutil.which("pdflatex"):
        Path("paper.tex").write_text(*blocks(TUTORIAL, "latex"))
        compiled = subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], input=b"", capture_output=True)
        assert compiled.returncode == 0 and Path("paper.pdf").exists(), compiled.stdout[-1500:]


@pytest.mark.slow
def test_the_readmes_table_is_what_its_command_prints(monkeypatch):
    """Another CPU trains to slightly other weights, which may also move a mark."""
    monkeypatch.setenv("COLUMNS", "80")
    real = cli(*shlex.split(commands(PAGES[0])[0], comments=True)[1:]).stdout
    (shown,) = blocks(PAGES[0], "text")
    numbers = [list(map(float, re.findall(r"\d+\.\d+", text))) for text in (real, shown)]
    assert len(numbers[0]) == 16 and numbers[0][:8] == pytest.approx(numbers[1][:8], abs=0.5)
    assert numbers[0][8:] == pytest.approx(numbers[1][8:], abs=0.05)
    assert re.sub(r"\d+\.\d+|[*~ -]", "", real) == re.sub(r"\d+\.\d+|[*~ -]", "", shown)


def test_the_example_study_file_is_valid():
    Path("study.toml").write_text(*blocks(REPOSITORY / "docs" / "running.md", "toml"))
    assert len(list(Study.parse(config="study.toml").combinations())) == 4


def test_the_python_example_runs():
    (source,) = blocks(REPOSITORY / "docs" / "reference.md", "python")
    names = {}
    exec(source.replace('fsbench.run("camelu",', 'fsbench.run("camelu", preset="smoke", episodes=2,'), names)
    assert len(names["table"]) == 8 and len(names["queries"]) == 8 * 2 * 25


def test_the_python_reference_has_every_public_name():
    page = (REPOSITORY / "docs" / "reference.md").read_text()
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
