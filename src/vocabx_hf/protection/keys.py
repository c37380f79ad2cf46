"""Classify each key in the answers: its value is structure, a decision, a copy, or free text."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import cast

from vocabx_hf.corpus.documents import Document, DocumentStore
from vocabx_hf.errors import VocabXError
from vocabx_hf.options import VocabXConfig
from vocabx_hf.protection.answer_formats import (
    BARE,
    BARE_KEY,
    END_KEY,
    START_KEY,
    AnswerFormat,
    AnswerScanner,
    Choice,
    with_paths,
)
from vocabx_hf.protection.choices import CHOICES_RULE, MASK, NEARLY_ALL, choice_at, find_choices, is_composite
from vocabx_hf.protection.copies import CopyFinder
from vocabx_hf.protection.evidence import MAX_DECISIONS, MIN_USES, Evidence, are_dates, classify_key, gather, last_name
from vocabx_hf.protection.names import NameFilter
from vocabx_hf.protection.pii import private_spans
from vocabx_hf.report.sections import Kind
from vocabx_hf.tokenizer.base import BaseBpe

MAX_DECISION_BYTES = 200
# What one example alone holds may be private, so it is written neither into the tokenizer nor into the report.
MIN_PUBLIC_EXAMPLES = 2
# Each key adds to the tokenizer's regex, so only the most used are judged.
_MAX_KEYS = 256
# Plain text holds the odd key or choice by chance, so there one counts only if this share of the texts have it.
_MIN_PLAIN_SHARE = 0.5
_MIN_CHOICE_SHARE = 0.1
# A path with less than this share of its key's uses is a slip, and not a second key of that name.
_MIN_PATH_SHARE = 0.05
# Formats are found in a sample. The search for choices is slow, so it reads less, and of a long answer the two ends.
_SAMPLE_EXAMPLES = 3_000
_SEARCHED_CHARACTERS = 300_000
_END_CHARACTERS = 400


@dataclass(frozen=True)
class KeyClassification:
    key: str
    kind: Kind
    reason: str
    n_uses: int
    leads: frozenset[tuple[AnswerFormat, str]]
    """Each (format, lead) that the key was seen with."""
    decisions: frozenset[tuple[AnswerFormat, str, str]]
    """(format, lead, text) of each value that gets a token."""

    @property
    def is_protected(self) -> bool:
        return self.kind in ("decision", "copy")

    @property
    def is_choice(self) -> bool:
        return any(isinstance(form, Choice) for form, _ in self.leads)

    @property
    def has_boundaries(self) -> bool:
        """A copied value in an unknown syntax cannot be found by the tokenizer. No new token touches it instead."""
        return self.kind == "decision" or (self.is_protected and not self.is_choice)


@dataclass(frozen=True)
class Protections:
    scanner: AnswerScanner
    keys: Sequence[KeyClassification] = ()
    """Most used first."""
    copy_finder: CopyFinder | None = None
    names: NameFilter | None = None

    @cached_property
    def kinds(self) -> dict[str, Kind]:
        return {key.key: key.kind for key in self.keys}

    @property
    def has_copies(self) -> bool:
        return any(key.kind == "copy" for key in self.keys) or bool(self.copy_finder and self.copy_finder.is_common)


def find_protections(
    documents: DocumentStore, base: BaseBpe, config: VocabXConfig, decision_keys: Collection[str] = ()
) -> Protections:
    """`decision_keys` were found in earlier data. This data may have too few of their labels to show it."""
    named = config.named_protections
    scanner = AnswerScanner(base.added_pattern)
    is_for_training = config.resolved_preset.is_for_training
    if not (config.finds_protections or named or is_for_training):
        return Protections(scanner)
    sample = [document.map(base.normalise) for document in documents[:_SAMPLE_EXAMPLES].head()]
    names = NameFilter(sample, base, config.learn_prompts) if is_for_training else None
    if not (config.finds_protections or named):
        return Protections(scanner, names=names)

    # The keys of the known formats.
    is_plain = all(document.is_plain for document in documents)
    judge = _Judge(config, is_plain, names.admits if names else bool, decision_keys)
    scanner = replace(scanner, paths=_ambiguous_paths(sample, scanner) | {key for key in named if "." in key})
    evidence = gather(sample, scanner)
    keys = list(judge.classified(evidence, len(sample)))

    # The choices in the text that those leave.
    kinds = {key.key: key.kind for key in keys if not _is_composite(key, evidence[key.key], named)}
    if BARE_KEY in kinds and evidence[BARE_KEY].seen.total() < NEARLY_ALL * len(sample):
        del kinds[BARE_KEY]  # A label that only some answers consist of opens the others.
    # In plain text a request cannot be told from its answer, so it is searched only if it shows no known format.
    is_searched = not (is_plain and "decision" in kinds.values()) and CHOICES_RULE not in config.disabled_rules
    choices = _choices(sample, scanner, kinds, is_plain) if is_searched else []
    for choice in choices:
        if choice.key in evidence:  # A real key has this name.
            choice.key += " (choice)"
    choices += _named_places(named, {*evidence, *(choice.key for choice in choices)}, sample, scanner)
    choices = [choice if choice.key in named else choice.keeping(judge.admits) for choice in choices]
    scanner = replace(scanner, choices=choices)

    # Both, in all the examples. Most plain text has no format, and the sample shows that.
    has_format = not is_plain or any(key.is_protected for key in keys)
    has_unread_examples = len(sample) < len(documents)
    if choices or named or (has_format and has_unread_examples):
        evidence = gather((document.map(base.normalise) for document in documents), scanner)
        keys = list(judge.classified(evidence, len(documents), {choice.key for choice in choices}))
    _check_named(named, evidence)
    keys = list(_without_composites(keys, evidence, named))
    scanner = replace(scanner, choices=[choice for choice in choices if choice.key in {key.key for key in keys}])
    finds_copies = config.finds_protections and not is_plain
    copy_finder = CopyFinder(sample, len(documents), base.has_word) if finds_copies else None
    return Protections(scanner, keys, copy_finder, names)


def _named_places(
    named: Mapping[str, str], keys: set[str], sample: Sequence[Document], scanner: AnswerScanner
) -> list[Choice]:
    """A name in `protect` that is no key is a place in the answers."""
    places = _unknown_names(named, keys)
    answers = [answer for document in sample for _, answer in scanner.answers(document)] if places else []
    return list(filter(None, (choice_at(place, answers) for place in places)))


def _unknown_names(named: Mapping[str, str], keys: Collection[str]) -> list[str]:
    known = {*keys, *map(last_name, keys)}
    return [name for name, kind in named.items() if name not in known and kind != "none"]


def _ambiguous_paths(sample: Iterable[Document], scanner: AnswerScanner) -> frozenset[str]:
    """The paths of the JSON keys whose names are common at more than one."""
    by_name: dict[str, Counter[str]] = defaultdict(Counter)
    for document in islice(sample, 500):
        for _, answer in scanner.answers(document):
            for path, value in with_paths(answer[:20_000]) if '":' in answer else ():
                by_name[value.key][path] += 1
    common = (
        [p for p, n in paths.items() if n >= max(MIN_USES, _MIN_PATH_SHARE * paths.total())]
        for paths in by_name.values()
    )
    return frozenset(path for paths in common if len(paths) > 1 for path in paths)


def _choices(
    sample: Sequence[Document], scanner: AnswerScanner, kinds: Mapping[str, Kind], plain: bool
) -> list[Choice]:
    """Search the answers, with JSON's keys and the values that are accounted for masked."""
    answers = []
    budget = _SEARCHED_CHARACTERS // 5 if plain else _SEARCHED_CHARACTERS
    for document in sample:
        masked = MASK.join(_masked(answer, scanner, kinds) for _, answer in scanner.answers(document) if answer.strip())
        if len(masked) > 2 * _END_CHARACTERS:
            masked = masked[:_END_CHARACTERS] + MASK + masked[-_END_CHARACTERS:]
        answers.append(masked)
        budget -= len(masked)
        if budget < 0:
            break
    return find_choices(answers, _MIN_PLAIN_SHARE if plain else _MIN_CHOICE_SHARE)


def _masked(answer: str, scanner: AnswerScanner, kinds: Mapping[str, Kind]) -> str:
    parts, done = [], 0
    for value in scanner.keyed(answer):
        start = max(value.lead_start, done)
        is_json = value.lead.startswith('"')
        kind = kinds.get(value.key)
        # Prose under a JSON key branches at every word, and the answer's decisions have keys of their own.
        if kind and (kind != "free" or is_json):
            parts += [answer[done:start], MASK]
            done = value.end
        elif is_json:
            parts += [answer[done:start], MASK, answer[max(value.start - 1, start) : value.start]]
            done = value.start
    return "".join([*parts, answer[done:]])


@dataclass(frozen=True)
class _Judge:
    config: VocabXConfig
    is_plain: bool
    admits: Callable[[str], bool]
    """Whether a key or a label is no person's name."""
    decision_keys: Collection[str]

    def classified(
        self, evidence: Mapping[str, Evidence], n_documents: int, choice_keys: Collection[str] = ()
    ) -> Iterator[KeyClassification]:
        named = self.config.named_protections
        for rank, (key, found) in enumerate(sorted(evidence.items(), key=lambda item: -item[1].seen.total())):
            if asked := named.get(key) or named.get(last_name(key)):
                kind, reason = cast(Kind, asked.replace("none", "free")), "named in `protect`"
            elif key in self.decision_keys and len(found.values) <= MAX_DECISIONS:
                kind, reason = "decision", "it was one in the earlier data"
            elif self.config.finds_protections and rank < _MAX_KEYS and self._is_common(found, n_documents):
                kind, reason = classify_key(found, bare=key == BARE_KEY)
                if key in choice_keys and kind != "decision":
                    continue  # Copied words and numbers are kept out of macros wherever they stand.
                reason = f"the answers branch here: {reason}" if key in choice_keys else reason
            else:
                continue
            leads = frozenset((form, lead) for form, lead, _ in found.seen)
            if not self._may_be_written(key, found, leads, is_named=bool(asked)):
                continue
            decisions = self._decisions(key, found) if kind == "decision" else frozenset()
            # The user's word, or a schema's, shows that the values are the task's.
            are_vouched_for = asked or found.n_enumerated
            if refused := {text for *_, text in decisions if not (are_vouched_for or self.admits(text))}:
                decisions = frozenset(each for each in decisions if each[2] not in refused)
                reason += f"; {len(refused):,} may be names, and get no token unless `protect` calls this a decision"
            yield KeyClassification(key, kind, reason, found.seen.total(), leads, decisions)

    def _is_common(self, found: Evidence, n_documents: int) -> bool:
        share = _MIN_PLAIN_SHARE if self.is_plain else min(form.min_share for form, _, _ in found.seen)
        n_examples = sum(n for (place, _), n in found.by_place.items() if place == 0)
        return found.seen.total() >= MIN_USES and n_examples >= max(share * n_documents, MIN_PUBLIC_EXAMPLES)

    def _may_be_written(
        self, key: str, found: Evidence, leads: Collection[tuple[AnswerFormat, str]], is_named: bool
    ) -> bool:
        """A key goes into the report. Its leads, and a choice's labels, go into the tokenizer's regex."""
        strict = self.config.resolved_preset.is_for_training
        spelt_out = ((lead, text) for form, lead, text in found.seen if isinstance(form, Choice))
        if private_spans(key, strict) or any(found.is_private(text, strict, len(lead)) for lead, text in spelt_out):
            return False
        written = [key, *(lead for _, lead in leads)]
        written += [label for form, _ in leads if isinstance(form, Choice) for label in form.labels]
        if any(map(self.config.excludes, written)):
            return False
        return is_named or all(map(self.admits, filter(None, written)))

    def _decisions(self, key: str, found: Evidence) -> frozenset[tuple[AnswerFormat, str, str]]:
        if len(found.values) > MAX_DECISIONS:
            raise VocabXError(
                f"protect calls {key!r} a decision, but it has {len(found.values):,} values and a decision "
                f"may have {MAX_DECISIONS:,}. Call it 'copy'."
            )
        strict = self.config.resolved_preset.is_for_training
        return frozenset(
            (form, lead, text)
            for form, lead, text in found.seen
            if text
            and found.n_examples[text] >= MIN_PUBLIC_EXAMPLES
            and len(text.encode()) <= MAX_DECISION_BYTES
            and not private_spans(lead + text, strict)
            and not found.is_private(text, strict)
            and not self.config.excludes(f' "{text}"')
        )


def _is_composite(key: KeyClassification, found: Evidence, named: Mapping[str, str]) -> bool:
    is_judged = key.key not in named and not found.n_enumerated and not key.is_choice
    values = found.values
    may_be_labels = key.kind == "decision" or (key.kind == "copy" and not found.is_often_copied)
    return is_judged and may_be_labels and len(values) > 1 and not are_dates(values) and is_composite(values)


def _without_composites(
    keys: list[KeyClassification], evidence: Mapping[str, Evidence], named: Mapping[str, str]
) -> Iterator[KeyClassification]:
    """A key that holds a template or a list of labels gives way to the choices inside it."""
    labels = {text for key in keys for form, _, text in key.decisions if isinstance(form, Choice)}
    for key in keys:
        if labels and key.key == BARE_KEY and key.kind in ("free", "structure"):
            continue
        if not _is_composite(key, evidence[key.key], named):
            yield key
        elif not any(label in evidence[key.key].values.most_common(1)[0][0] for label in labels):
            bare = any(form is BARE for form, _ in key.leads)
            reason = "combinations of several labels, so left as the base splits them"
            yield key if bare or key.kind == "copy" else replace(key, kind="copy", reason=reason, decisions=frozenset())


def _check_named(named: Mapping[str, str], evidence: Mapping[str, Evidence]) -> None:
    if missing := _unknown_names(named, evidence):
        known = ", ".join(map(repr, list(evidence)[:20])) or "none"
        raise VocabXError(
            f"protect names {missing[0]!r}, but no answer has a value under that key. "
            f"Use a name that `vocabx analyze` lists, the text before the value, {START_KEY} or {END_KEY}. "
            f"Keys found: {known}."
        )
