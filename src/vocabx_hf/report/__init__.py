"""The report: what a vocabulary saves, and how the trained model does. docs/report.md describes each key."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

from vocabx_hf.errors import VocabXError, first_line
from vocabx_hf.folders import PRICES_FILE, REPORT_FILE, TOKENS_FILE
from vocabx_hf.folders.writing import atomic_write
from vocabx_hf.registry import CONTROL
from vocabx_hf.report import sections
from vocabx_hf.report.forecast import forecast

FORMAT_VERSION = 1
PASSING = ("better", "same")
CHECKS = frozenset({"no_repeats", "no_inventions", "negations", "clean_text", "length", "variety"})
"""The metrics that look for a fault of writing, and say nothing of the task."""
# Some spreadsheets start a new cell after a comma or a semicolon too.
_FORMULA = re.compile(r'(^" *|[,;])([-+=@－＋＝＠])')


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
    base: sections.Base
    options: dict[str, Any]
    data: sections.Data
    rows: sections.Size
    tokens: sections.Tokens
    cost: sections.Cost
    sources: sections.Sources
    curve: sections.Curve
    protected: sections.Protected
    exceptions: sections.Exceptions
    example: sections.ShownText
    parameters: sections.Parameters | None = None
    quality: sections.Quality | None = None
    evaluation: sections.Evaluation | None = None
    serving: list[sections.Serving] = field(default_factory=list)
    route: sections.Route | None = None
    deployment: sections.Deployment | None = None
    warnings: list[str] = field(default_factory=list)
    new_tokens: list[ListedToken] = field(default_factory=list, repr=False)
    """Best first. Stored beside the report, as a table for people to read."""

    def __str__(self) -> str:
        return " | ".join(self.summary)

    @property
    def summary(self) -> list[str]:
        """Tokens, cost and the vocabulary's size, before and after."""
        if self.options.get("method") == CONTROL:
            return [f"a control: it keeps its base's vocabulary of {self.rows['before']:,} tokens, and saves none"]
        total = f"tokens {change(self.tokens['total'])}"
        if "assistant" in self.tokens["fields"]:
            tokens = [f"answer tokens {change(self.written_tokens)}", f"with the prompts, {total}"]
        else:
            tokens = [total]
        return [
            *tokens,
            f"estimated cost to serve {0 - saving(self.cost['per_1000_requests']):+.1%}",
            f"vocabulary {self.rows['before']:,} → {self.rows['after']:,}, with {sum(self.rows['new'].values()):,} new",
            f"on {self.tokens['data']}{self.interval}",
        ]

    @property
    def interval(self) -> str:
        """A clause on how far the saving in generated tokens may be off. Answers that all save alike give none."""
        bounds = self.tokens.get("saving_interval")
        if not bounds or bounds[0] == bounds[1]:
            return ""
        what = "answer tokens" if "assistant" in self.tokens["fields"] else "tokens"
        return "; 95% interval of the {} saved: {:.1%} to {:.1%}".format(what, *bounds)

    @property
    def written_tokens(self) -> sections.Pair:
        """Those of the answers, or all of a plain text's."""
        return self.tokens["fields"].get("assistant") or self.tokens["total"]

    @property
    def forecast(self) -> list[sections.Forecast]:
        """Worked out when asked, so that it follows the tokens. Empty without the model's shape, or for plain text."""
        if not self.deployment or "assistant" not in self.tokens["fields"] or self.options.get("method") == CONTROL:
            return []
        n_requests = self.tokens["requests"]
        written: Mapping[str, Any] = self.written_tokens
        total: Mapping[str, Any] = self.tokens["total"]
        answer = {side: written[side] / n_requests for side in ("before", "after")}
        prompt = {side: total[side] / n_requests - answer[side] for side in ("before", "after")}
        if self.evaluation:  # What the two models wrote counts for more than how the data splits.
            answer["after"] = answer["before"] * (1 - saving(self.evaluation["generated_tokens"]))
        return forecast(self.deployment, prompt, answer, self.rows["after"])

    @property
    def decision_keys(self) -> list[str]:
        return [found["key"] for found in self.protected["keys"] if found["kind"] == "decision"]

    @property
    def is_worse(self) -> bool:
        return bool(self.evaluation and self.evaluation["verdict"] == "worse")

    def forget_measurements(self) -> None:
        """Quality, the verdict and serving were measured on weights that are about to change."""
        stale = self.quality.get("warnings", ()) if self.quality else ()
        self.warnings = [warning for warning in self.warnings if warning not in stale]
        self.quality = None
        self.evaluation = None
        self.serving = []

    def set_quality(self, quality: sections.Quality) -> None:
        self.quality = quality
        self.warnings += quality.get("warnings", ())

    def add_training_time(self, seconds: float) -> None:
        self.cost["training_seconds"] = round(self.cost.get("training_seconds", 0) + seconds, 2)

    def add_serving(self, run: sections.Serving) -> None:
        """A run replaces those with its settings, except that one cut short does not replace a finished one."""
        settings = itemgetter("backend", "batch_size", "speculation", "prefix_caching", "label")
        others = [old for old in self.serving if settings(old) != settings(run) or old["finished"] > run["finished"]]
        self.serving = [*others, run]

    def to_dict(self) -> dict[str, Any]:
        stored = {item.name: getattr(self, item.name) for item in fields(self) if item.name != "new_tokens"}
        stored["forecast"] = self.forecast
        absent = [key for key in ("evaluation", "route", "deployment", "forecast") if not stored[key]]
        return {"format_version": FORMAT_VERSION, **{key: stored[key] for key in stored if key not in absent}}

    def save(self, folder: Path) -> None:
        text = json.dumps(self.to_dict(), indent=2, ensure_ascii=False)
        atomic_write(folder / REPORT_FILE, text + "\n")
        if fitted := [run["prices"] for run in self.serving if run["prices"]]:
            atomic_write(folder / PRICES_FILE, json.dumps(fitted[-1], indent=2) + "\n")
        lines = ["token\tkind\tuses (measured on the training examples)\tgain (estimated)"]
        for token in self.new_tokens:
            lines.append(f"{_cell(token.text)}\t{token.kind}\t{token.uses}\t{token.gain:.1f}")
        atomic_write(folder / TOKENS_FILE, "\n".join(lines) + "\n")

    @classmethod
    def load(cls, path: Path, tokens_path: Path | None = None) -> Report:
        try:
            stored = json.loads(path.read_text(encoding="utf-8-sig"))
            version = stored["format_version"]
            if version <= FORMAT_VERSION:
                _validator().validate_python(stored)
                report = cls(**{item.name: stored[item.name] for item in fields(cls) if item.name in stored})
                lines = tokens_path.read_text(encoding="utf-8").split("\n")[1:-1] if tokens_path else []
                for text, kind, uses, gain in (line.split("\t") for line in lines):
                    report.new_tokens.append(ListedToken(json.loads(text), kind, int(uses), float(gain)))
                return report
        except (OSError, ValueError, KeyError, TypeError) as error:
            cause = ": ".join(str(error).split("\n")[1:3]).partition(" [")[0] or first_line(error)
            raise VocabXError(f"{path} is not a whole report ({' '.join(cause.split())}). Build it again.") from error
        raise VocabXError(f"{path} has format {version}, which is newer than this release. Upgrade vocabx-hf.")


@functools.cache
def _validator(kind: type = Report) -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(kind)


def json_schema() -> dict[str, Any]:
    """The JSON Schema of vocabx_report.json. `make schema` writes it to report.schema.json."""
    schema = _validator().json_schema()
    del schema["properties"]["new_tokens"], schema["$defs"]["ListedToken"]
    schema["properties"] = {"format_version": {"const": FORMAT_VERSION}, **schema["properties"]}
    schema["properties"]["forecast"] = {"type": "array", "items": _validator(sections.Forecast).json_schema()}
    schema["required"].insert(0, "format_version")
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema, "title": REPORT_FILE}


def saving(pair: Mapping[str, Any]) -> float:
    """The share saved, from a `before` and an `after`."""
    return 1 - pair["after"] / pair["before"] if pair["before"] else 0.0


def change(pair: Mapping[str, Any]) -> str:
    """
    >>> change({"before": 2000, "after": 500})
    '2,000 → 500 (-75.0%)'
    """
    return f"{pair['before']:,.0f} → {pair['after']:,.0f} ({0 - saving(pair):+.1%})"


def visible(text: str) -> str:
    """Users' text as a JSON string that holds nothing for a terminal or a table to act on."""
    return printable(json.dumps(text, ensure_ascii=False))


def _cell(text: str) -> str:
    r"""A JSON string that a spreadsheet takes for text. It drops the quotes, and would run what starts as a formula.

    >>> print(_cell("=1+1"), _cell(' "'))
    "\u003d1+1" " \u0022"
    """
    cell = visible(text)
    if text.endswith('"') and text.count('"') == 1:  # A spreadsheet would read the last two quotes as one, and go on.
        cell = cell.removesuffix('\\""') + r'\u0022"'
    return _FORMULA.sub(lambda match: rf"{match[1]}\u{ord(match[2]):04x}", cell)


def printable(text: str) -> str:
    """Text with its line breaks and control characters written as JSON's escapes."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else json.dumps(character)[1:-1] for character in text)
