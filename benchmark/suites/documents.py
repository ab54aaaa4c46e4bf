"""The small JSON files that `reproduce` keeps beside the results."""

import json
from pathlib import Path
from typing import TypeVar

from pydantic import TypeAdapter

from fsbench.core.errors import InputError, first_line
from fsbench.core.files import parse_json, write_text

_Content = TypeVar("_Content")


def write_document(path: Path, format_name: str, version: int, adapter: TypeAdapter[_Content], held: _Content) -> None:
    document = {"format": format_name, "version": version, **adapter.dump_python(held, mode="json")}
    write_text(path, json.dumps(document, indent=1, ensure_ascii=False) + "\n")


def read_document(path: Path, format_name: str, version: int, adapter: TypeAdapter[_Content]) -> _Content:
    kind = format_name.removeprefix("fsbench-")
    try:
        document = parse_json(path.read_bytes())
        if document["format"] != format_name:
            raise ValueError(f"it is not an fsbench {kind} file")
        if int(document["version"]) <= version:
            return adapter.validate_python(document)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"The {kind} file {path} is damaged: {first_line(error)}. Move it away, and rerun it."
        ) from error
    raise InputError(f"{path} has {kind} format {document['version']}, from a newer fsbench. Upgrade fsbench.")
