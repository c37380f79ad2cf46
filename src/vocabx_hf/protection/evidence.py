"""What the data shows of one key, and the kind of value that follows from it."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

import regex

from vocabx_hf.corpus.documents import Document
from vocabx_hf.protection.answer_formats import AnswerFormat, AnswerScanner, Value
from vocabx_hf.protection.copies import may_be_name
from vocabx_hf.protection.pii import private_spans
from vocabx_hf.report.sections import Kind

MAX_DECISIONS = 1024
MIN_USES = 4
_FEW_VALUES, _FEW_GRADES = 12, 32
_SHORT_VALUE = 40
_PLAIN_CONTEXT, _SETTING = 4_000, 400
_NUMBER = regex.compile(r"[-+]?[0-9][0-9.,-]{0,30}%?")
# A JSON schema's property with an `enum` of two or more.
_ENUM = regex.compile(r'"([^"\n]{1,80})":\s*\{[^{}]{0,1000}?"enum":\s*\[[^\],]{1,200},')
_DATE_OR_TIME = regex.compile(
    r"\d{4}(?:[-/]\d\d|[./]\d\d?[./]\d|[年년]|\\u5e74|\\ub144)|\d[-/.]\d\d?[-/.]\d{4}|\d:\d\d"
)


@dataclass
class Evidence:
    seen: Counter[tuple[AnswerFormat, str, str]] = field(default_factory=Counter)
    by_place: Counter[tuple[int, str]] = field(default_factory=Counter)
    n_examples: Counter[str] = field(default_factory=Counter)
    """By value."""
    n_copied: int = 0
    n_offered: int = 0
    """Uses where the prompt holds another of the key's values too: it lists the options."""
    n_enumerated: int = 0
    """Uses where a schema in the prompt gives the key an `enum`."""
    toolsets: Counter[int] = field(default_factory=Counter)
    """Uses where the value is the name of one of the example's tools, by a hash of those tools."""
    settings: dict[str, tuple[str, int]] = field(default_factory=dict)
    """For each value that could be a decision: the text around its first use, and its place in that."""
    last_other: str = ""
    last: str = ""

    def add(self, value: Value, place: int, request: str, instructions: str) -> None:
        self.seen[value.format, value.lead, value.text] += 1
        self.by_place[place, value.text] += 1
        if value.text != self.last:
            self.last_other, self.last = self.last, value.text
        copied = value.text.casefold() in request
        if copied and value.text.isdigit():
            copied = bool(regex.search(rf"(?<![0-9]){value.text}(?![0-9])", request))
        # A system prompt may describe the customer. One that lists the options has another of the values too.
        if may_be_name(value.text) and value.text in instructions:
            copied, request = True, request + instructions.casefold()
        self.n_copied += copied
        self.n_offered += f'"{value.text}"' in instructions or (copied and self.last_other.casefold() in request)

    def is_private(self, text: str, strict: bool, n_before: int = 0) -> bool:
        """Whether a value, or the `n_before` characters that lead to it, are private where they stand."""
        setting, at = self.settings.get(text, (text, 0))
        return any(start < at + len(text) and at - n_before < end for start, end in private_spans(setting, strict))

    def values(self) -> Counter[str]:
        counts: Counter[str] = Counter()
        for (_, _, text), n in self.seen.items():
            counts[text] += n
        return counts


def gather(documents: Iterable[Document], scanner: AnswerScanner) -> dict[str, Evidence]:
    evidence: dict[str, Evidence] = defaultdict(Evidence)
    for document in documents:
        text = document.text
        first_user = next((start for name, start, _ in document.spans() if name == "user"), 0)
        asked = (text[a:b] for name, a, b in document.spans() if name in ("user", "tool") and a >= first_user)
        instructions, request = text[:first_user], "".join(asked).casefold()
        enumerated = set(_ENUM.findall(text)) if '"enum"' in text else ()
        tools = "".join(part for role, part in document.parts[:3] if role == "tool")
        places: Counter[str] = Counter()
        in_example: set[tuple[str, str]] = set()
        for origin, value in scanner.values(document):
            if document.is_plain:
                at = origin + value.start
                request = text[max(at - _PLAIN_CONTEXT, 0) : at].casefold()
            evidence[value.key].add(value, places[value.key], request, instructions)
            evidence[value.key].n_enumerated += value.key.rpartition(".")[2] in enumerated
            if f'"name": "{value.text}"' in tools:
                evidence[value.key].toolsets[hash(tools)] += 1
            places[value.key] += 1
            if (value.key, value.text) not in in_example:
                in_example.add((value.key, value.text))
                evidence[value.key].n_examples[value.text] += 1
            settings = evidence[value.key].settings
            if value.text not in settings and len(settings) <= MAX_DECISIONS:
                at = origin + value.start
                start = max(at - _SETTING, 0)
                settings[value.text] = text[start : at + _SETTING], at - start
    return evidence


def classify_key(found: Evidence, bare: bool) -> tuple[Kind, str]:
    values = found.values()
    n_uses = values.total()
    if found.n_enumerated >= 0.8 * n_uses and len(values) <= MAX_DECISIONS:
        return "decision", "a schema in the prompt lists its values"
    # A model that only ever wrote a name as one token could not call a tool that training never showed.
    if len(found.toolsets) > 1 and len(values) > 1 and found.toolsets.total() >= 0.8 * n_uses:
        return "copy", "the names of tools that differ between examples"
    if len(values) == 1:
        return "structure", "always the same value"
    places = Counter(place for place, _ in found.by_place)
    if max(places.values()) == 1 and n_uses >= MIN_USES * len(places):
        return "structure", "its place in the answer fixes its value"

    # Good-Turing: the share of values seen once estimates how often a value will be new.
    novelty = sum(n == 1 for n in values.values()) / n_uses
    copied = found.n_copied / n_uses
    length = sum(len(text) * n for text, n in values.items()) / n_uses
    offered = found.n_offered >= 0.8 * n_uses
    closed = (
        novelty <= (0.2 if offered else 0.05)
        and len(values) <= min(MAX_DECISIONS, n_uses / 2)
        and length <= 2 * _SHORT_VALUE
    )
    # However few the data holds, others will come, and a model that never wrote one in parts could not write them.
    if closed and not offered and are_dates(values):
        return "copy", "dates or times, so left as the base splits them"
    if closed and sum(n for text, n in values.items() if _NUMBER.fullmatch(text)) >= 0.8 * n_uses:
        if copied >= 0.8 and not offered:
            return "copy", f"numbers, {copied:.0%} of which occur in the prompt"
        if not _is_scale(values):
            return "copy", "numbers that are no small scale, so left as the base splits them"
    # A few customers may fill a small data set, and their names are no labels.
    n_names = sum(n for text, n in values.items() if may_be_name(text) and not text.isupper())
    if copied >= 0.8 and not offered and n_names >= 0.8 * n_uses:
        return "copy", f"names, {copied:.0%} of which occur in the prompt"
    if closed and (offered or copied < 0.5 or len(values) <= _FEW_VALUES):
        return "decision", f"{len(values):,} values in {n_uses:,} uses, {novelty:.0%} of them seen once"
    if copied >= 0.5:
        return "copy", f"{copied:.0%} of its values occur in the prompt"
    if length <= _SHORT_VALUE and not bare:
        return (
            "copy",
            f"short values from an open set ({novelty:.0%} seen once), so left as the base splits them",
        )
    return "free", f"open text, {length:.0f} characters on average"


def are_dates(values: Counter[str]) -> bool:
    return sum(n for text, n in values.items() if _DATE_OR_TIME.search(text)) >= values.total() / 2


def _is_scale(values: Counter[str]) -> bool:
    """Whether numbers are the few steps of a scale, such as stars or grades, and not measurements or years."""
    numbers = [text for text in values if _NUMBER.fullmatch(text)]
    if all(len(text) > 5 or regex.fullmatch(r"(?:1[5-9]|20)[0-9][0-9]", text) for text in numbers):
        return False
    n_decimals = max(len(text.partition(".")[2]) for text in numbers)
    step = math.gcd(
        *(int(regex.sub(r"\D", "", a + b.ljust(n_decimals, "0"))) for a, _, b in (n.partition(".") for n in numbers))
    )
    return len(values) <= (_FEW_GRADES if step >= 5 and values.total() >= 20 * len(values) else _FEW_VALUES)
