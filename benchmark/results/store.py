"""A results folder: a file for each result, named by its content."""

import shutil
from contextlib import suppress
from pathlib import Path

from fsbench.core.device import MIXED_PRECISION
from fsbench.core.errors import InputError
from fsbench.core.files import atomic_path, write_text
from fsbench.results.record import ModelInfo, Result, TrialInfo, cell_key, parse_result
from fsbench.results.side_files import file_stem, side_paths


class ResultStore:
    def __init__(self, folder: Path, option: str = "--results") -> None:
        self.folder, self._option = folder, option

    def path(self, model: ModelInfo, test: TrialInfo, seed: int) -> Path:
        key = cell_key(model, test)[:12]
        return self.folder / f"{file_stem(model.method)}_{file_stem(test.dataset)}_{test.task}_{key}_seed{seed}.json"

    def rename_mixed(self, path: Path) -> None:
        """Give the result that `holds_mixed` finds its own name."""
        result = read_result(path)
        own = self.path(result.model, result.test, result.seed)
        try:
            path.replace(path.with_suffix(".json.old") if own.exists() else own)
        except FileNotFoundError:  # another process has done so
            return
        except OSError as error:
            raise InputError(f"{path} is in {MIXED_PRECISION}, and cannot be renamed to say so.") from error

    def add(self, result: Result) -> Path:
        """With the side files that lie beside its own file."""
        for source in side_paths(result.file.parent, result.test) if result.file else ():
            if source.exists() and not (self.folder / source.name).exists():
                with atomic_path(self.folder / source.name) as partial:
                    shutil.copyfile(source, partial)
        path = self.path(result.model, result.test, result.seed)
        write_text(path, result.to_json())
        return path

    def read_all(self) -> list[Result]:
        """Subfolders are other collections, and are not read."""
        if not self.folder.is_dir():
            raise InputError(
                f"The results folder {self.folder} does not exist. Run `fsbench run`, or set {self._option}."
            )
        paths = [path for path in sorted(self.folder.glob("*.json")) if not path.name.startswith(".")]
        if not paths:
            inner = sorted({path.parent for path in self.folder.glob("*/*_seed*.json")})
            remedy = f"Try {self._option} {inner[0]}." if inner else "Run `fsbench run` first."
            raise InputError(f"{self.folder} holds no results. {remedy}")
        return [read_result(path) for path in paths]


def holds_mixed(path: Path) -> bool:
    """`path` is a float32 result's name, under which release 1 also stored bfloat16 results."""
    with suppress(OSError):  # there is none, or whoever reads or writes it next will say what is wrong
        stored = path.read_bytes()
        return MIXED_PRECISION.encode() in stored and parse_result(stored, path).model.precision == MIXED_PRECISION
    return False


def read_result(path: Path) -> Result:
    try:
        return parse_result(path.read_bytes(), path)
    except OSError as error:
        raise InputError(f"Cannot read the result file {path}: {error.strerror}.") from error
