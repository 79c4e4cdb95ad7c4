"""Keeping users' text as text in the cells of tables."""

import re

_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    **{sign: "{" + sign + "}" for sign in "[]"},
    **{sign: "\\" + sign for sign in "&%$#_{}"},
}


def csv_text(text: str) -> str:
    """``text``, behind an apostrophe if a spreadsheet would run it as a formula."""
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text


def markdown_text(text: str) -> str:
    """``text`` on one line, without Markdown's or HTML's meanings."""
    return re.sub(r"([\\`*_\[\]<>|&~$#])", r"\\\1", " ".join(text.split()))


def latex_text(text: str) -> str:
    """``text`` on one line, without LaTeX's meanings."""
    return "".join(_LATEX.get(sign, sign) for sign in " ".join(text.split()))
