"""A table of text, as the terminal, Markdown and LaTeX show it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from fedpeel.text import printable

_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "±": r"$\pm$",
    "≈": r"$\approx$",
    "–": "--",
} | {character: f"\\{character}" for character in "&%$#_{}"}


class Strong(str):
    """A cell that is set in bold."""

    strong = True


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    caption: str = ""
    text_columns: int = 1
    """This many columns are aligned left, and the rest right."""

    def plain(self) -> str:
        """`*` stands for bold."""
        lines = [
            [printable(cell) + "*" * isinstance(cell, Strong) for cell in row]
            for row in (self.header, *self.rows)
        ]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join(
            "  ".join(
                cell.ljust(width) if column < self.text_columns else cell.rjust(width)
                for column, (cell, width) in enumerate(zip(line, widths, strict=True))
            ).rstrip()
            for line in lines
        )

    def markdown(self) -> str:
        def cell(text: str) -> str:
            escaped = re.sub(r"([\\`*_\[\]<>|&$])", r"\\\1", printable(text))
            return f"**{escaped}**" if isinstance(text, Strong) else escaped

        rule = ["---" if at < self.text_columns else "---:" for at in range(len(self.header))]
        lines = [map(cell, self.header), rule, *(map(cell, row) for row in self.rows)]
        return "".join(f"| {' | '.join(line)} |\n" for line in lines) + f"\n{cell(self.caption)}\n"

    def latex(self) -> str:
        def cell(text: str) -> str:
            escaped = "".join(_LATEX.get(character, character) for character in printable(text))
            return rf"\textbf{{{escaped}}}" if isinstance(text, Strong) else escaped

        header, *rows = (" & ".join(map(cell, row)) + r" \\" for row in (self.header, *self.rows))
        columns = "l" * self.text_columns + "r" * (len(self.header) - self.text_columns)
        lines = [
            r"% Needs \usepackage{booktabs,graphicx}.",
            r"\begin{table}",
            r"\centering",
            rf"\caption{{{cell(self.caption)}}}",
            r"\resizebox{\linewidth}{!}{%",
            rf"\begin{{tabular}}{{{columns}}}",
            *(r"\toprule", header, r"\midrule", *rows, r"\bottomrule"),
            r"\end{tabular}}",
            r"\end{table}",
        ]
        return "\n".join(lines) + "\n"
