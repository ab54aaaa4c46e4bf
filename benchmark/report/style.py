"""What the user asks of a table's or a figure's look."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from fsbench.core.errors import InputError, no_effect
from fsbench.core.names import canonical, suggestion

FORMATS = ("text", "markdown", "latex", "csv", "json", "html")
FOR_PROGRAMS = ("csv", "json")
FEW, ALL, NONE = "few", "all", "none"
_MOST_DECIMALS = 4
FULL_WIDTH = 6.5  # inches, which a two-column paper has for a table that spans both


@dataclass(frozen=True)
class Style:
    notes: str = FEW
    std: bool = False  # the deviation over seeds, in place of the interval
    rename: Sequence[str] = ()  # each as OLD=NEW
    caption: str | None = None
    label: str | None = None
    width: float | None = None
    latex_caption: str | None = None  # which is written as it is
    decimals: int | None = None
    mean: bool = False  # whether there is a column of means
    ablation: bool = False  # whether each setting that differs between rows has a column

    def __post_init__(self) -> None:
        if self.caption and self.latex_caption:
            raise InputError("Give --caption or --latex-caption, not both.")
        if self.decimals not in (None, *range(_MOST_DECIMALS + 1)):
            raise InputError(f"--decimals takes 0 to {_MOST_DECIMALS}, not {self.decimals}.")
        if self.label is not None and not re.fullmatch(r"[A-Za-z0-9:._/+-]+", self.label):
            raise InputError(f"--label takes letters, digits and : . _ / + -, as in tab:main, not '{self.label}'.")

    def require_effect(self, format_name: str) -> None:
        unused = [] if format_name == "latex" else ["label", "width", "latex_caption"]
        unused += ["caption", "rename", "std", "decimals", "mean", "ablation"] if format_name in FOR_PROGRAMS else []
        for name in unused:
            if getattr(self, name) or (name, self.decimals) == ("decimals", 0):
                raise no_effect(f"--{canonical(name)}", f"on --format {format_name}")

    def number(self, value: float, spread: float | None = None, sign: str = "") -> str:
        places = 2 if self.decimals is None else self.decimals
        return f"{value:{sign}.{places}f}" + ("" if spread is None else f" ± {spread:.{places}f}")

    def new_names(self, known: Collection[str]) -> dict[str, str]:
        """By the `known` name. A label may hold an equals sign, so the longest known name that fits is the old one."""
        names: dict[str, str] = {}
        for typed in self.rename:
            cuts = [(typed[: sign.start()], typed[sign.end() :].strip()) for sign in re.finditer("=", typed)]
            if not cuts:
                raise InputError(f"--rename takes OLD=NEW, not '{typed}'.")
            for old, new in reversed(cuts):
                if found := [name for name in known if canonical(name) == canonical(old) and new]:
                    names |= dict.fromkeys(found, new)
                    break
            else:
                raise InputError(
                    f"--rename {typed} names no row, method or dataset that is shown, or no new name."
                    f"{suggestion(cuts[-1][0], known)} Choose from: {'; '.join(dict.fromkeys(known))}."
                )
        return names
