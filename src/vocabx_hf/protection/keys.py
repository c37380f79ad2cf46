"""Classify each key in the answers: its value is structure, a decision, a copy, or free text."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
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
from vocabx_hf.protection.choices import MASK, choice_at, find_choices, is_composite
from vocabx_hf.protection.copies import CopyFinder
from vocabx_hf.protection.evidence import MAX_DECISIONS, MIN_USES, Evidence, are_dates, classify_key, gather
from vocabx_hf.protection.names import NameFilter
from vocabx_hf.protection.pii import private_spans
from vocabx_hf.report.sections import Kind
from vocabx_hf.tokenizer.base import BaseBpe

MAX_DECISION_BYTES = 200
# What one example alone holds may be private, so it is written neither into the tokenizer nor into the report.
MIN_PUBLIC_EXAMPLES = 2
_MAX_KEYS = 256
_MIN_BARE_SHARE = 0.9
_MIN_PLAIN_SHARE, _MIN_CHOICE_SHARE, _MIN_PATH_SHARE = 0.5, 0.1, 0.05
# Formats and choices are found in a sample. Of a long answer, the two ends are searched.
_SAMPLE_BYTES, _SAMPLE_EXAMPLES = 2 << 20, 3_000
_SEARCHED_CHARACTERS, _END_CHARACTERS = 300_000, 400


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
    def has_boundaries(self) -> bool:
        """A copied value in an unknown syntax cannot be found by the tokenizer. No new token touches it instead."""
        return self.kind == "decision" or (self.is_protected and not any(isinstance(f, Choice) for f, _ in self.leads))


@dataclass(frozen=True)
class Protections:
    scanner: AnswerScanner
    keys: Sequence[KeyClassification] = ()
    """Most used first."""
    copy_finder: CopyFinder | None = None
    names: NameFilter | None = None

    @property
    def kinds(self) -> dict[str, Kind]:
        return {key.key: key.kind for key in self.keys}

    @property
    def has_copies(self) -> bool:
        return any(key.kind == "copy" for key in self.keys) or bool(self.copy_finder and self.copy_finder.is_common)


def find_protections(
    documents: DocumentStore, base: BaseBpe, config: VocabXConfig, decision_keys: Collection[str] = ()
) -> Protections:
    """`decision_keys` were found in earlier data. This data may have too few of their labels to show it."""
    named, scanner = config.named_protections, AnswerScanner(base.added_pattern)
    if not (config.finds_protections or named or config.resolved_preset.is_for_training):
        return Protections(scanner)
    sample = [each.map(base.normalise) for each in documents[:_SAMPLE_EXAMPLES].split(_SAMPLE_BYTES)[0]]
    names = NameFilter(sample, base, config.learn_prompts) if config.resolved_preset.is_for_training else None
    if not (config.finds_protections or named):
        return Protections(scanner, names=names)
    admits = names.admits if names else bool
    all_plain = all(document.is_plain for document in documents)
    scanner = replace(scanner, paths=_ambiguous_paths(sample, scanner) | {key for key in named if "." in key})
    evidence = gather(sample, scanner)
    keys = list(_classified(evidence, len(sample), all_plain, config, (), admits, decision_keys))
    composite = {key.key for key in keys if _is_composite(key, evidence[key.key], named)}
    # A label that only some answers consist of opens the others.
    is_partial = BARE_KEY in evidence and evidence[BARE_KEY].seen.total() < _MIN_BARE_SHARE * len(sample)
    kinds = {key.key: key.kind for key in keys if key.key not in composite | ({BARE_KEY} if is_partial else set())}
    # In plain text a request cannot be told from its answer, so it is searched only if it shows no known format.
    choices = [] if all_plain and "decision" in kinds.values() else _choices(sample, scanner, kinds, all_plain)
    for choice in choices:
        if choice.key in evidence:  # A real key has this name.
            choice.key += " (choice)"
    choices += _named_places(named, {*evidence, *(choice.key for choice in choices)}, sample, scanner)
    choices = [choice if choice.key in named else choice.keeping(admits) for choice in choices]
    scanner = replace(scanner, choices=choices)

    # Most plain text has no format, and the sample shows that.
    if choices or named or (len(sample) < len(documents) and not (all_plain and not any(k.is_protected for k in keys))):
        evidence = gather((document.map(base.normalise) for document in documents), scanner)
        keys = list(_classified(evidence, len(documents), all_plain, config, choices, admits, decision_keys))
    _check_named(named, evidence)
    keys = list(_without_composites(keys, evidence, named))
    scanner = replace(scanner, choices=[choice for choice in choices if choice.key in {key.key for key in keys}])
    finds_copies = config.finds_protections and not all_plain
    copy_finder = CopyFinder(sample, len(documents), base.has_word) if finds_copies else None
    return Protections(scanner, keys, copy_finder, names)


def _named_places(
    named: Mapping[str, str], keys: set[str], sample: Sequence[Document], scanner: AnswerScanner
) -> list[Choice]:
    """A name in `protect` that is no key is a place in the answers."""
    known = keys | {key.rpartition(".")[2] for key in keys}
    places = [name for name, kind in named.items() if name not in known and kind != "none"]
    answers = [answer for document in sample for _, answer in scanner.answers(document)] if places else []
    return list(filter(None, (choice_at(place, answers) for place in places)))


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
    answers, n_characters = [], 0
    for document in sample:
        masked = MASK.join(_masked(answer, scanner, kinds) for _, answer in scanner.answers(document) if answer.strip())
        if len(masked) > 2 * _END_CHARACTERS:
            masked = masked[:_END_CHARACTERS] + MASK + masked[-_END_CHARACTERS:]
        answers.append(masked)
        if (n_characters := n_characters + len(masked)) > _SEARCHED_CHARACTERS / (1 + 4 * plain):
            break
    return find_choices(answers, _MIN_PLAIN_SHARE if plain else _MIN_CHOICE_SHARE)


def _masked(answer: str, scanner: AnswerScanner, kinds: Mapping[str, Kind]) -> str:
    parts, done = [], 0
    for value in scanner.keyed(answer):
        start = max(value.start - len(value.lead) - value.format.quoted, done)
        is_json, kind = value.lead.startswith('"'), kinds.get(value.key)
        # Prose under a JSON key branches at every word, and the answer's decisions have keys of their own.
        if kind and (kind != "free" or is_json):
            parts += [answer[done:start], MASK]
            done = value.start + len(value.text)
        elif is_json:
            parts += [answer[done:start], MASK, answer[max(value.start - 1, start) : value.start]]
            done = value.start
    return "".join([*parts, answer[done:]])


def _classified(
    evidence: Mapping[str, Evidence],
    n_documents: int,
    plain: bool,
    config: VocabXConfig,
    choices: Sequence[Choice],
    admits: Callable[[str], bool],
    decision_keys: Collection[str],
) -> Iterator[KeyClassification]:
    named, found_in_data = config.named_protections, {choice.key for choice in choices}
    for rank, (key, found) in enumerate(sorted(evidence.items(), key=lambda item: -item[1].seen.total())):
        n_uses = found.seen.total()
        share = _MIN_PLAIN_SHARE if plain else min(form.min_share for form, _, _ in found.seen)
        n_examples = sum(n for (place, _), n in found.by_place.items() if place == 0)
        is_format = (
            rank < _MAX_KEYS and n_uses >= MIN_USES and n_examples >= max(share * n_documents, MIN_PUBLIC_EXAMPLES)
        )
        if asked := named.get(key) or named.get(key.rpartition(".")[2]):
            kind, reason = cast(Kind, asked.replace("none", "free")), "named in `protect`"
        elif key in decision_keys and len(found.values()) <= MAX_DECISIONS:
            kind, reason = "decision", "it was one in the earlier data"
        elif config.finds_protections and is_format:
            kind, reason = classify_key(found, bare=key == BARE_KEY)
            if key in found_in_data and kind != "decision":
                continue  # Copied words and numbers are kept out of macros wherever they stand.
            reason = f"the answers branch here: {reason}" if key in found_in_data else reason
        else:
            continue
        # A choice's labels and leads are written into the tokenizer's regex.
        spelt_out = ((lead, text) for form, lead, text in found.seen if isinstance(form, Choice))
        strict = config.resolved_preset.is_for_training
        if private_spans(key, strict) or any(found.is_private(text, strict, len(lead)) for lead, text in spelt_out):
            continue
        leads = frozenset((form, lead) for form, lead, _ in found.seen)
        written = [key, *(lead for _, lead in leads)]
        written += [label for form, _ in leads if isinstance(form, Choice) for label in form.labels]
        if any(map(config.excludes, written)) or not (asked or all(map(admits, filter(None, written)))):
            continue
        decisions = _decisions(key, found, config) if kind == "decision" else frozenset()
        # The user's word, or a schema's, shows that the values are the task's.
        refused = set() if asked or found.n_enumerated else {text for *_, text in decisions if not admits(text)}
        if refused:
            decisions = frozenset(each for each in decisions if each[2] not in refused)
            reason += f"; {len(refused):,} may be names, and get no token unless `protect` calls this a decision"
        yield KeyClassification(key, kind, reason, n_uses, leads, decisions)


def _is_composite(key: KeyClassification, found: Evidence, named: Mapping[str, str]) -> bool:
    is_judged = key.key not in named and not found.n_enumerated and not any(isinstance(f, Choice) for f, _ in key.leads)
    values = found.values()
    may_be_labels = key.kind == "decision" or (key.kind == "copy" and found.n_copied < 0.5 * key.n_uses)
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
        elif not any(label in evidence[key.key].values().most_common(1)[0][0] for label in labels):
            bare = any(form is BARE for form, _ in key.leads)
            reason = "combinations of several labels, so left as the base splits them"
            yield key if bare or key.kind == "copy" else replace(key, kind="copy", reason=reason, decisions=frozenset())


def _check_named(named: Mapping[str, str], evidence: Mapping[str, Evidence]) -> None:
    names = {name for key in evidence for name in (key, key.rpartition(".")[2])}
    if missing := [key for key, kind in named.items() if key not in names and kind != "none"]:
        known = ", ".join(map(repr, list(evidence)[:20])) or "none"
        raise VocabXError(
            f"protect names {missing[0]!r}, but no answer has a value under that key. "
            f"Use a name that `vocabx analyze` lists, the text before the value, {START_KEY} or {END_KEY}. "
            f"Keys found: {known}."
        )


def _decisions(key: str, found: Evidence, config: VocabXConfig) -> frozenset[tuple[AnswerFormat, str, str]]:
    if len(found.values()) > MAX_DECISIONS:
        raise VocabXError(
            f"protect calls {key!r} a decision, but it has {len(found.values()):,} values and a decision "
            f"may have {MAX_DECISIONS:,}. Call it 'copy'."
        )
    return frozenset(
        (form, lead, text)
        for form, lead, text in found.seen
        if text
        and found.n_examples[text] >= MIN_PUBLIC_EXAMPLES
        and len(text.encode()) <= MAX_DECISION_BYTES
        and not private_spans(lead + text, config.resolved_preset.is_for_training)
        and not found.is_private(text, config.resolved_preset.is_for_training)
        and not config.excludes(f' "{text}"')
    )
