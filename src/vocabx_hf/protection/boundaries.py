"""The forced boundaries that no token may cross: after a chat's headers, and around protected values."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import regex

from vocabx_hf.corpus.rendering.template import Header
from vocabx_hf.protection.answer_formats import BARE, Conventions, JsonLiteral, JsonString
from vocabx_hf.protection.keys import KeyClassification
from vocabx_hf.tokenizer.base import BaseBpe
from vocabx_hf.tokenizer.byte_level import FALLBACK_BYTE
from vocabx_hf.tokenizer.patterns import END, START, escape, trie

_MAX_LEAD = 96


@dataclass(frozen=True)
class ForcedBoundaries:
    pattern: str = ""
    """Matches each header and each protected value; empty if there is none."""
    decisions: dict[str, tuple[str, str]] = field(default_factory=dict)
    """Each pre-token that must be one token, with an example of the text before and after it."""
    copies: list[tuple[str, str, str]] = field(default_factory=list)
    """A made-up value for each copied key, between such texts."""

    def touch(self, text: str) -> bool:
        return bool(self.pattern and regex.search(self.pattern, text))


def plan_boundaries(base: BaseBpe, headers: Sequence[Header], keys: Sequence[KeyClassification]) -> ForcedBoundaries:
    # A SentencePiece base may put a space of its own after an added token.
    anchor = START if base.byte_level else START + " ?"
    alternatives = [
        (anchor if anchored else "") + escape(base.normalise(text)) + (r"\n*" if takes_line_breaks else "")
        for text, anchored, takes_line_breaks in sorted(headers, key=lambda header: -len(header.text))
    ]
    leads: dict[str, set[str]] = defaultdict(set)
    decisions: dict[str, tuple[str, str]] = {}
    labels, copies = set(), set()
    for key in filter(lambda key: key.has_boundaries, keys):
        mixed = key.kind == "decision" and {JsonString, JsonLiteral} <= {type(form) for form, _ in key.leads}
        conventions = Conventions(base.space_joins_digits, mixed)
        for form, lead in key.leads:
            if form is not BARE and len(lead) <= _MAX_LEAD:
                for behind, value in form.rules(lead, conventions):
                    leads[value].add(behind)
                if key.kind == "copy":
                    copies.add(form.in_context(lead, form.made_up_value, conventions))
        for form, lead, text in sorted(key.decisions, key=lambda each: (type(each[0]).__name__, *each[1:])):
            before, pretoken, after = form.in_context(lead, text, conventions)
            if len(lead) <= _MAX_LEAD and not FALLBACK_BYTE.fullmatch(pretoken) and pretoken not in base.once_added:
                decisions.setdefault(pretoken, (before, after))
                if form is BARE:
                    labels.add(pretoken)
    for value, behinds in sorted(leads.items()):
        if "" in behinds:
            alternatives.append(value)
            continue
        # One cheap look at the last character spares most positions the list of keys.
        last = "|".join(sorted({escape(behind[-1]) for behind in behinds}))
        alternatives.append(f"(?<={last})(?<={'|'.join(map(escape, sorted(behinds)))}){value}")
    if labels:
        alternatives.append(rf"(?:(?<![\p{{L}}\p{{N}} ])|(?= )){trie(labels)}(?=\n?{END})")
    return ForcedBoundaries("|".join(alternatives), decisions, sorted(copies))
