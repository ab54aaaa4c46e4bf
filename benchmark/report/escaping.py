"""Whatever a user named a dataset or a method, it stays text in every format."""

import re
import unicodedata
from typing import Any

from fsbench.core.log import logger
from fsbench.core.names import some

_GREEK = (
    "alpha beta gamma delta varepsilon zeta eta theta iota kappa lambda mu nu xi o pi rho varsigma sigma tau upsilon "
    "varphi chi psi omega"
)
_SIGNS = (
    "±pm ∓mp ×times ÷div ·cdot ∘circ †dagger ‡ddagger ≤leq ≥geq ≠neq ≈approx ∼sim ≡equiv ∝propto ≪ll ≫gg "
    "→rightarrow ←leftarrow ↔leftrightarrow ↑uparrow ↓downarrow ⇒Rightarrow ∞infty ∂partial ∇nabla √surd ∑Sigma "
    "∏Pi ∈in ⊂subset ∪cup ∩cap ⊕oplus ⊗otimes ℓell ★star •bullet ′prime µmu ϵepsilon ϕphi ϑvartheta ∆Delta ΓGamma "
    "ΔDelta ΘTheta ΛLambda ΞXi ΠPi ΣSigma ΥUpsilon ΦPhi ΨPsi ΩOmega"
)
# In math mode, which needs no package and no font beyond Computer Modern.
_LATEX_ESCAPES = {
    **{chr(0x3B1 + place): f"$\\{name}$" if name != "o" else name for place, name in enumerate(_GREEK.split())},
    **dict(zip("ΑΒΕΖΗΙΚΜΝΟΡΤΧ", "ABEZHIKMNOPTX", strict=True)),
    **{sign[0]: f"$\\{sign[1:]}$" for sign in _SIGNS.split()},
    **{raised: f"$^{{{plain}}}$" for raised, plain in zip("⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻", "0123456789+-", strict=True)},
    **{lowered: f"$_{plain}$" for plain, lowered in enumerate("₀₁₂₃₄₅₆₇₈₉")},
    **{character: f"\\{character}" for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "−": "$-$",
    "°": r"\raisebox{.7ex}{$\circ$}",  # a superscript would be too small
    # After a row's \\, these would be read as its options.
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
}
_IN_PDFLATEX = "ßæÆœŒøØłŁı–—‘’“”…§©®™£€¥¡¿½¼¾‰\N{NO-BREAK SPACE}"
_ACCENTS = "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327"
_LONG_WORD = 16


def one_line(text: str) -> str:
    return re.sub(r"[\x00-\x1f\x7f]", " ", text)


def markdown(text: str) -> str:
    escaped = re.sub(r"[\\`*_\[\]<>|&~$#]", r"\\\g<0>", one_line(text))
    return re.sub(r"^(\d*)([-+.)])(?= )", r"\1\\\2", escaped)  # would start a nested list


def latex(text: str) -> str:
    quoted = re.sub(r'"([^"]*)"', r"``\1''", one_line(text))
    escaped = " ".join(map(_latex_word, quoted.split(" ")))
    return re.sub(r"-(?=-)|[!?](?=`)", r"\g<0>{}", escaped)  # or they would join as ligatures


def _latex_word(word: str) -> str:
    """A long one, such as a path, may break after its separators, or failing those anywhere."""
    word = unicodedata.normalize("NFC", word)
    parts = (
        re.findall(rf"[^_/.,:]{{1,{_LONG_WORD}}}[_/.,:]*|[_/.,:]+", word) if len(word) > 1.5 * _LONG_WORD else [word]
    )
    return r"\allowbreak{}".join("".join(_LATEX_ESCAPES.get(one, one) for one in part) for part in parts)


def warn_of_missing_letters(source: str) -> None:
    def is_set(letter: str) -> bool:
        base, *accents = list(unicodedata.normalize("NFD", letter))
        return letter in _IN_PDFLATEX or (base.isascii() and len(accents) < 2 and set(accents) <= set(_ACCENTS))

    if missing := [letter for letter in dict.fromkeys(source) if not is_set(letter)]:
        logger.warning(
            f"Plain pdflatex has no {some(missing, 5)}. Use --rename, or compile with a package or font that has them."
        )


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
