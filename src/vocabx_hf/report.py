"""The data of a report. docs/report.md describes each field, and `report.schema.json` pins them down."""

from __future__ import annotations

import json
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple

from vocabx_hf.errors import VocabXError, first_line
from vocabx_hf.folders import PRICES_FILE, REPORT_FILE, TOKENS_FILE, write_whole

FORMAT_VERSION = 1

Section = dict[str, Any]


class ListedToken(NamedTuple):
    text: str
    kind: str
    uses: int
    gain: float


@dataclass
class Report:
    """Each section of figures says whether they are `measured` or `estimated` (`basis`), and on what (`data`)."""

    version: str
    fingerprint: str
    base: Section
    options: Section
    data: Section
    rows: Section
    tokens: Section
    cost: Section
    sources: Section
    curve: Section
    protected: Section
    exceptions: Section
    example: Section
    parameters: Section | None = None
    quality: Section | None = None
    serving: list[Section] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    new_tokens: list[ListedToken] = field(default_factory=list, repr=False)
    """Best first. Stored beside the report, as a table for people to read."""

    def __str__(self) -> str:
        """One line: tokens, cost and rows, before and after."""
        changes = [f"tokens {change(self.tokens['total'])}"]
        if "assistant" in self.tokens["fields"]:
            changes.append(f"answer tokens {change(self.tokens['fields']['assistant'])}")
        changes.append(f"estimated cost per 1,000 requests {change(self.cost['per_1000_requests'])}")
        changes.append(f"rows {self.rows['before']:,} → {self.rows['after']:,}")
        return f"{' | '.join(changes)} | on {self.tokens['data']}"

    def forget_measurements(self) -> None:
        """Quality and serving were measured on weights that are about to change."""
        stale = (self.quality or {}).get("warnings", ())
        self.warnings = [warning for warning in self.warnings if warning not in stale]
        self.quality, self.serving = None, []

    def add_serving(self, run: Section) -> None:
        """A run replaces those with its settings, except that one cut short does not replace a finished one."""
        settings = ("backend", "batch_size", "speculation", "prefix_caching", "label")
        self.serving = [
            other
            for other in self.serving
            if any(other[name] != run[name] for name in settings) or other["finished"] > run["finished"]
        ] + [run]

    def to_dict(self) -> dict[str, Any]:
        stored = {item.name: getattr(self, item.name) for item in fields(self) if item.name != "new_tokens"}
        return {"format_version": FORMAT_VERSION, **stored}

    def save(self, folder: Path) -> None:
        text = json.dumps(self.to_dict(), indent=2, ensure_ascii=False)
        write_whole(folder / REPORT_FILE, text + "\n")
        for run in [run for run in self.serving if run["prices"]][-1:]:
            write_whole(folder / PRICES_FILE, json.dumps(run["prices"], indent=2) + "\n")
        lines = ["token\tkind\tuses (measured on the training rows)\tgain (estimated)"]
        for token in self.new_tokens:
            lines.append(f"{visible(token.text)}\t{token.kind}\t{token.uses}\t{token.gain:.1f}")
        write_whole(folder / TOKENS_FILE, "\n".join(lines) + "\n")

    @classmethod
    def load(cls, path: Path, tokens_path: Path | None = None) -> Report:
        try:
            stored = json.loads(path.read_text(encoding="utf-8-sig"))
            version = stored["format_version"]
            if version <= FORMAT_VERSION:
                report = cls(**{item.name: stored[item.name] for item in fields(cls) if item.name in stored})
                lines = tokens_path.read_text(encoding="utf-8").split("\n")[1:-1] if tokens_path else []
                for text, kind, uses, gain in (line.split("\t") for line in lines):
                    report.new_tokens.append(ListedToken(json.loads(text), kind, int(uses), float(gain)))
                return report
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise VocabXError(f"{path} is not a whole report ({first_line(error)}). Build it again.") from error
        raise VocabXError(f"{path} has format {version}, which is newer than this release. Upgrade vocabx-hf.")


def saving(pair: Section) -> float:
    """The share saved, from a `before` and an `after`."""
    return 1 - pair["after"] / pair["before"] if pair["before"] else 0.0


def change(pair: Section) -> str:
    """
    >>> change({"before": 2000, "after": 500})
    '2,000 → 500 (-75.0%)'
    """
    return f"{pair['before']:,.0f} → {pair['after']:,.0f} ({0 - saving(pair):+.1%})"


def visible(text: str) -> str:
    """Users' text as a JSON string that holds nothing for a terminal or a table to act on."""
    return printable(json.dumps(text, ensure_ascii=False))


def printable(text: str) -> str:
    """Text with its line breaks and control characters written as JSON's escapes."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else json.dumps(character)[1:-1] for character in text)
