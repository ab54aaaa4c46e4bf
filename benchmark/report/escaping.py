"""Whatever a user named a dataset or a method, it stays text in every format."""

import re
from collections.abc import Callable
from html import escape
from typing import Any

_LATEX_ESCAPES = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    # After a row's \\, these would be read as its options.
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    "†": r"\dag{}",
    "‡": r"\ddag{}",
    "×": r"$\times$",
    "α": r"$\alpha$",
    "β": r"$\beta$",
    "λ": r"$\lambda$",
    "±": r"$\pm$",
}


def one_line(text: str) -> str:
    return re.sub(r"[\x00-\x1f\x7f]", " ", text)


def markdown(text: str) -> str:
    escaped = re.sub(r"[\\`*_\[\]<>|&~$#]", r"\\\g<0>", one_line(text))
    return re.sub(r"^(\d*)([-+.)])(?= )", r"\1\\\2", escaped)  # would start a nested list


def latex(text: str) -> str:
    return "".join(_LATEX_ESCAPES.get(character, character) for character in one_line(text))


def html(text: str) -> str:
    return escape(one_line(text))


def for_format(format_name: str) -> Callable[[str], str]:
    return {"markdown": markdown, "latex": latex, "html": html}.get(format_name, one_line)


def plot_text(text: str) -> str:
    """matplotlib reads text between dollar signs as a formula."""
    return one_line(text).replace("$", r"\$")


def csv_value(value: Any) -> Any:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return f"{value:.4f}" if abs(value) >= 1e-3 or not value else f"{value:.3g}"
    # A spreadsheet would run such text as a formula.
    return f"'{value}" if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")) else value
