"""The cuts that no token may cross: after a chat's headers, and around protected values."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import regex

from vocabx_hf.corpus.patterns import END, START, escape, trie
from vocabx_hf.corpus.protect import Finding
from vocabx_hf.corpus.values import LITERAL, Form
from vocabx_hf.vocabulary.base import Base
from vocabx_hf.vocabulary.spelling import FALLBACK_BYTE

_STRING_BODY = r'(?:[^"\\\n]|\\.)'
_MAX_LEAD = 96


@dataclass(frozen=True)
class Cuts:
    pattern: str = ""
    """Matches each header and each protected value; empty if there is none."""
    decisions: dict[str, tuple[str, str]] = field(default_factory=dict)
    """Each piece that must be one token, with an example of the text before and after it."""
    copies: list[tuple[str, str, str]] = field(default_factory=list)
    """A made-up value for each copied key, between such texts."""

    def touch(self, text: str) -> bool:
        return bool(self.pattern and regex.search(self.pattern, text))


def plan_cuts(base: Base, headers: Sequence[tuple[str, bool]], findings: Sequence[Finding]) -> Cuts:
    """`headers` holds each header's text and whether it starts a piece."""
    # A SentencePiece base may put a space of its own after an added token.
    anchor = START if base.byte_level else START + " ?"
    alternatives = [
        (anchor if anchored else "") + escape(base.normalise(text))
        for text, anchored in sorted(headers, key=lambda header: -len(header[0]))
    ]
    leads: dict[str, set[str]] = defaultdict(set)
    decisions: dict[str, tuple[str, str]] = {}
    labels, copies = set(), set()
    for finding in filter(lambda finding: finding.is_protected, findings):
        # Where a string may also be null, the quotes go with it, so that one token makes the whole choice.
        mixed = finding.kind == "decision" and {"string", "literal"} <= {form for form, _ in finding.spellings}
        for form, lead in finding.spellings:
            if form != "bare" and len(lead) <= _MAX_LEAD:
                for behind, value in _rules(base, form, lead, mixed):
                    leads[value].add(behind)
                if finding.kind == "copy":
                    copies.add(_in_context(base, form, lead, "-1" if form == "literal" else "(of the)", mixed))
        for form, lead, text in sorted(finding.decisions):
            before, piece, after = _in_context(base, form, lead, text, mixed)
            if len(lead) <= _MAX_LEAD and not FALLBACK_BYTE.fullmatch(piece) and piece not in base.once_added:
                decisions.setdefault(piece, (before, after))
                if form == "bare":
                    labels.add(piece)
    for value, behinds in sorted(leads.items()):
        # One cheap look at the last character spares most positions the list of keys.
        last = "|".join(sorted({escape(behind[-1]) for behind in behinds}))
        alternatives.append(f"(?<={last})(?<={'|'.join(map(escape, sorted(behinds)))}){value}")
    if labels:
        alternatives.append(rf"(?:(?<![\p{{L}}\p{{N}} ])|(?= )){trie(labels)}(?=\n?{END})")
    return Cuts("|".join(alternatives), decisions, sorted(copies))


def _rules(base: Base, form: Form, lead: str, mixed: bool) -> list[tuple[str, str]]:
    """(text behind, pattern of the value). A leading space stays with the value where the base has it so."""
    if form == "item":
        return [(lead + '"', rf'{_STRING_BODY}+(?="[\s ]{{0,64}}[,\]])')]
    if form == "tag":
        return [(lead, r"[^<\n]+(?=\n?</)")]
    if form == "string" and not mixed:
        return [(lead + '"', _STRING_BODY + "+")]
    value = {"string": f'"{_STRING_BODY}*"', "literal": LITERAL, "line": r"[^\n]+"}[form]
    if not lead.endswith(" "):
        return [(lead, value)]
    if _joins_space(base, "1"):
        return [(lead[:-1], " " + value)]
    return [(lead[:-1], " (?![0-9])" + value), (lead, "(?=[0-9])" + value)]


def _in_context(base: Base, form: Form, lead: str, text: str, mixed: bool) -> tuple[str, str, str]:
    """(text before, piece, text after) of a value, as the rules cut it."""
    if form == "item" or (form == "string" and not mixed):
        return lead + '"', text, '"]'
    if form == "tag":
        return lead, text, "</"
    if form == "string":
        text = f'"{text}"'
    after = {"bare": "", "line": "\n"}.get(form, "}")
    if lead.endswith(" ") and (form == "bare" or _joins_space(base, text)):
        return lead[:-1], " " + text, after
    return lead, text, after


def _joins_space(base: Base, text: str) -> bool:
    return text[0] not in "0123456789" or base.spell(" 1") in base.index
