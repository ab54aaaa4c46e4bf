"""A results folder: a file for each result, named by its content."""

import re
from pathlib import Path

from fsbench.core.errors import InputError
from fsbench.core.files import write_text
from fsbench.results.record import Model, Result, Test, cell_key, parse_result


class ResultStore:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, model: Model, test: Test, seed: int) -> Path:
        method, dataset = (re.sub(r"[^A-Za-z0-9]+", "-", name).strip("-")[:40] for name in (model.method, test.dataset))
        key = cell_key(model, test)[:12]
        return self.folder / f"{method}_{dataset}_{test.task}_{key}_seed{seed}.json"

    def find(self, model: Model, test: Test, seed: int) -> Result | None:
        path = self.path(model, test, seed)
        return _read(path) if path.exists() else None

    def add(self, result: Result) -> None:
        write_text(self.path(result.model, result.test, result.seed), result.to_json())

    def read_all(self) -> list[Result]:
        """Subfolders are other collections, and are not read."""
        if not self.folder.is_dir():
            raise InputError(f"The results folder {self.folder} does not exist. Run `fsbench run`, or set --results.")
        paths = [path for path in sorted(self.folder.glob("*.json")) if not path.name.startswith(".")]
        if not paths:
            inner = sorted({path.parent for path in self.folder.glob("*/*.json")})
            remedy = f"Try --results {inner[0]}." if inner else "Run `fsbench run` first."
            raise InputError(f"{self.folder} holds no results. {remedy}")
        return [_read(path) for path in paths]


def _read(path: Path) -> Result:
    try:
        return parse_result(path.read_bytes(), str(path))
    except OSError as error:
        raise InputError(f"Cannot read the result file {path}: {error.strerror}.") from error
