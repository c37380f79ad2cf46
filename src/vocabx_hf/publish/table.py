"""A titled table, which the page, the card and the terminal each render in their own way."""

import re
from dataclasses import dataclass, field


class Quoted(str):
    """A cell that comes from users' data, to be shown as code and never interpreted."""


@dataclass(frozen=True)
class Table:
    title: str
    caption: str
    header: list[str] = field(default_factory=list)
    rows: list[list[str]] = field(default_factory=list)
    plot: str = ""

    def is_numeric(self, column: int) -> bool:
        return all(re.fullmatch(r"(?:[-+\d,.%() →]|to|e[-+])*", row[column]) for row in self.rows)
