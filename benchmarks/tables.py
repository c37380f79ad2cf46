"""Tables in Markdown. A row that other code measured is marked."""

from dataclasses import dataclass, field

OTHER_CODE_MARK = "†"
NOT_MEASURED = "–"


@dataclass
class Table:
    header: list[str]
    rows: list[list[str]] = field(default_factory=list)
    other_code: set[str] = field(default_factory=set)
    """The digests of the code behind the marked rows."""

    def add(self, results, label, *cells):
        """Add a row, whose figures come from `results`. Without any result there is no row."""
        if not results:
            return
        other_code = {result.code for result in results if not result.is_current}
        if other_code:
            label = f"{label} {OTHER_CODE_MARK}"
        self.other_code |= other_code
        self.rows.append([label, *cells])

    def markdown(self):
        if not self.rows:
            return "*Not measured yet.*"
        alignments = ["---"] + ["---:"] * (len(self.header) - 1)
        lines = [self.header, alignments, *self.rows]
        return "\n".join(f"| {' | '.join(map(str, cells))} |" for cells in lines)

    def footnote(self):
        if not self.other_code:
            return ""
        return f"{OTHER_CODE_MARK} Measured with other code than this checkout's: {', '.join(sorted(self.other_code))}."


def stored(results, names):
    """The results of those jobs that have one."""
    return [results[name] for name in names if name in results]
