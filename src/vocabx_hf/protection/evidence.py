"""What the data shows of one key, and the kind of value that follows from it."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

import regex

from vocabx_hf.corpus.documents import Document
from vocabx_hf.protection.answer_formats import AnswerFormat, AnswerScanner, Value
from vocabx_hf.protection.copies import may_be_name
from vocabx_hf.protection.escapes import unescaped
from vocabx_hf.protection.free_text import is_prose
from vocabx_hf.protection.pii import private_spans
from vocabx_hf.report.sections import Kind

# Each label takes a token, and a place in the tokenizer's regex.
MAX_DECISIONS = 1024
# Fewer uses show nothing of a key.
MIN_USES = 4
# Data is noisy, so a test holds of a key if it holds of this share of its uses.
_MOSTLY = 0.8
# In a closed set, at most this share of the uses are of a value that is seen once.
MAX_NOVELTY = 0.05
# A prompt that lists the options closes the set itself, so rare ones say less.
_MAX_NOVELTY_IF_OFFERED = 0.2
# So few values are labels, even if they are numbers or are in the prompt too.
_FEW_VALUES = 12
# A scale in round steps, such as 0 to 200 by tens, may have more.
_FEW_GRADES = 32
# In characters. A name or an id is about this long at most, and a label twice that.
_SHORT_VALUE = 40
# A plain text has no prompt, so this much of the text before a value stands in for one.
_PLAIN_CONTEXT = 4_000
# What marks a value as private, such as `password:`, stands within this many characters of it.
_SETTING = 400
_NUMBER = regex.compile(r"[-+]?[0-9][0-9.,-]{0,30}%?")
# A JSON schema's property with an `enum` of two or more.
_ENUM = regex.compile(r'"([^"\n]{1,80})":\s*\{[^{}]{0,1000}?"enum":\s*\[[^\],]{1,200},')
_DATE_OR_TIME = regex.compile(
    r"\d{4}(?:[-/]\d\d|[./]\d\d?[./]\d|[年년]|\\u5e74|\\ub144)|\d[-/.]\d\d?[-/.]\d{4}|\d:\d\d"
)


@dataclass
class Evidence:
    seen: Counter[tuple[AnswerFormat, str, str]] = field(default_factory=Counter)
    values: Counter[str] = field(default_factory=Counter)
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
        self.values[value.text] += 1
        self.by_place[place, value.text] += 1
        if value.text != self.last:
            self.last_other, self.last = self.last, value.text
        copied = value.text.casefold() in request or unescaped(value.text).casefold() in request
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

    @property
    def is_often_copied(self) -> bool:
        return self.n_copied >= self.values.total() / 2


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
        for value in scanner.values(document):
            found = evidence[value.key]
            if document.is_plain:
                request = text[max(value.start - _PLAIN_CONTEXT, 0) : value.start].casefold()
            found.add(value, places[value.key], request, instructions)
            found.n_enumerated += last_name(value.key) in enumerated
            if f'"name": "{value.text}"' in tools:
                found.toolsets[hash(tools)] += 1
            places[value.key] += 1
            if (value.key, value.text) not in in_example:
                in_example.add((value.key, value.text))
                found.n_examples[value.text] += 1
            if value.text not in found.settings and len(found.settings) <= MAX_DECISIONS:
                start = max(value.start - _SETTING, 0)
                found.settings[value.text] = text[start : value.start + _SETTING], value.start - start
    return evidence


def last_name(key: str) -> str:
    """Of a key that goes by its dotted path."""
    return key.rpartition(".")[2]


def classify_key(found: Evidence, bare: bool) -> tuple[Kind, str]:
    """The kind of a key's values, and the reason. The first outcome that fits counts."""
    values = found.values
    n_uses = values.total()
    most_uses = _MOSTLY * n_uses
    copied = found.n_copied / n_uses
    length = sum(len(unescaped(text)) * n for text, n in values.items()) / n_uses
    # Good-Turing: the share of values seen once estimates how often a value will be new.
    novelty = sum(n == 1 for n in values.values()) / n_uses
    n_values_by_place = Counter(place for place, _ in found.by_place)

    is_enumerated = found.n_enumerated >= most_uses and len(values) <= MAX_DECISIONS
    names_tools = len(found.toolsets) > 1 and len(values) > 1 and found.toolsets.total() >= most_uses
    is_fixed_by_place = max(n_values_by_place.values()) == 1 and n_uses >= MIN_USES * len(n_values_by_place)
    is_offered = found.n_offered >= most_uses
    is_from_prompt = found.n_copied >= most_uses and not is_offered
    is_seldom_new = novelty <= (_MAX_NOVELTY_IF_OFFERED if is_offered else MAX_NOVELTY)
    is_closed = is_seldom_new and len(values) <= min(MAX_DECISIONS, n_uses / 2) and length <= 2 * _SHORT_VALUE
    are_few_numbers = is_closed and sum(n for text, n in values.items() if _NUMBER.fullmatch(text)) >= most_uses
    are_names = sum(n for text, n in values.items() if may_be_name(text) and not text.isupper()) >= most_uses

    if is_enumerated:
        return "decision", "a schema in the prompt lists its values"
    # A model that only ever wrote a name as one token could not call a tool that training never showed.
    if names_tools:
        return "copy", "the names of tools that differ between examples"
    if len(values) == 1:
        return "structure", "always the same value"
    if is_fixed_by_place:
        return "structure", "its place in the answer fixes its value"
    # However few the data holds, others will come, and a model that never wrote one in parts could not write them.
    if is_closed and not is_offered and are_dates(values):
        return "copy", "dates or times, so left as the base splits them"
    if are_few_numbers and is_from_prompt:
        return "copy", f"numbers, {copied:.0%} of which occur in the prompt"
    if are_few_numbers and not _is_scale(values):
        return "copy", "numbers that are no small scale, so left as the base splits them"
    # A few customers may fill a small data set, and their names are no labels.
    if are_names and is_from_prompt:
        return "copy", f"names, {copied:.0%} of which occur in the prompt"
    if is_closed and (is_offered or not found.is_often_copied or len(values) <= _FEW_VALUES):
        return "decision", f"{len(values):,} values in {n_uses:,} uses, {novelty:.0%} of them seen once"
    if found.is_often_copied:
        return "copy", f"{copied:.0%} of its values occur in the prompt"
    # A whole sentence may be short, above all in Chinese.
    if length <= _SHORT_VALUE and not bare and sum(n for text, n in values.items() if is_prose(text)) < most_uses:
        return "copy", f"short values from an open set ({novelty:.0%} seen once), so left as the base splits them"
    return "free", f"open text, {length:.0f} characters on average"


def are_dates(values: Counter[str]) -> bool:
    return sum(n for text, n in values.items() if _DATE_OR_TIME.search(text)) >= values.total() / 2


def _is_scale(values: Counter[str]) -> bool:
    """Whether numbers are the few steps of a scale, such as stars or grades, and not measurements or years."""
    numbers = [text for text in values if _NUMBER.fullmatch(text)]
    if all(len(text) > 5 or regex.fullmatch(r"(?:1[5-9]|20)[0-9][0-9]", text) for text in numbers):
        return False
    n_decimals = max(len(text.partition(".")[2]) for text in numbers)
    padded = (whole + decimals.ljust(n_decimals, "0") for whole, _, decimals in (n.partition(".") for n in numbers))
    step = math.gcd(*(int(regex.sub(r"\D", "", number)) for number in padded))
    has_round_steps = step >= 5 and values.total() >= 20 * len(values)
    return len(values) <= (_FEW_GRADES if has_round_steps else _FEW_VALUES)
