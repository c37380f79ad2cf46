"""Put a new vocabulary's report together."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import cycle
from typing import Any

import numpy as np
import regex

from vocabx_hf import __version__
from vocabx_hf.corpus.documents import Document, DocumentStore
from vocabx_hf.corpus.split import MAX_HELD_OUT, Corpus
from vocabx_hf.options import VocabXConfig
from vocabx_hf.prices import ModelShape, cost, head_factor
from vocabx_hf.protection.free_text import BOILERPLATE_SHARE
from vocabx_hf.protection.keys import Protections
from vocabx_hf.registry import CONTROL
from vocabx_hf.report import ListedToken, Report, saving, sections, visible
from vocabx_hf.report.forecast import deployment_of
from vocabx_hf.tokenizer.checks import spans_of, split_text
from vocabx_hf.tokenizer.loading import describe_base, untruncated
from vocabx_hf.tokenizer.manifest import manifest_of
from vocabx_hf.vocabulary.learner import LearnedVocabulary
from vocabx_hf.vocabulary.methods import MINERS
from vocabx_hf.vocabulary.remaining import is_all_labels, remaining_shares
from vocabx_hf.vocabulary.token_counts import (
    BaseEncoder,
    TokenCounts,
    count_tokens,
    growth_by_script,
    pair,
    saving_interval,
)

KINDS = ("subword", *MINERS, "phrase", "tail", "decision")
_EXCEPTIONS = {
    "crossed_boundaries": "a prompt's last token took in the start of the answer",
    "crossed_values": "a label or a copied value shared a token with the text beside it",
    "split_decisions": "a label that training did not show took several tokens",
}
# Answers that grow by less are within the noise of a held-out set.
_LOSS = 0.002
# A change below this share hardly shows in a server's cost.
_LITTLE = 0.05
# These are slow for each example. The first finds one case to show, and the second gives shares to a point or two.
_N_SAMPLED = 50
_N_EXPLAINED = 200
# With nothing held out, this much of the training text is measured.
_MAX_TRAINING_BYTES_MEASURED = 4 << 20

# For the made-up answer: the words and numbers to replace, what replaces them, and what a report has room for.
_WORD = regex.compile(r"\\[^u]|(?<=\p{L})['’]\p{L}{1,2}\b|(\p{N}++)|((?:[\p{L}\p{M}\p{So}]|\\u\w{4})++)")
_FILLER = "some other words stand here in place of what was written"
_MAX_CHARACTERS = 600


@dataclass
class Reporter:
    base: Any
    new: Any
    learned: LearnedVocabulary
    corpus: Corpus
    config: VocabXConfig
    shape: ModelShape | None
    base_encoder: BaseEncoder

    def report(self, example: str | None, n_image_tokens: float = 0) -> Report:
        corpus, new_tokens = self.corpus, self.learned.new_tokens
        documents, source, backend = self.base_encoder.documents, self.base_encoder.base, self.new.backend_tokenizer
        data = f"{len(documents):,} {'held-out' if corpus.held_out else 'training'} example{'s' * (len(documents) > 1)}"
        training = f"{len(corpus.learning):,} training examples"
        kinds = {backend.token_to_id(token.token): token.kind for token in new_tokens}
        counts = count_tokens(self.base_encoder, backend, kinds, self.learned.protections)
        for side in (counts.before, counts.after):
            side["user"] += round(n_image_tokens * len(documents))
        listed = [
            ListedToken(text, token.kind, token.uses, token.gain)
            for text, token in zip(backend.decode_batch([[i] for i in kinds]), new_tokens, strict=True)
        ]
        costs, sources = self._costs(counts, len(documents), data)
        vocab_size = len(self.new)
        n_own = self.learned.n_tokens_by_own_encoder(documents, source)
        return Report(
            version=__version__,
            fingerprint=manifest_of(self.new)["fingerprint"],
            base=describe_base(self.base.name_or_path),
            options=self.config.for_report(),
            data={
                "rows": corpus.n_examples, "duplicates": corpus.n_duplicates, "skipped": 0,
                "learnt_from": len(corpus.learning), "held_out": len(corpus.held_out),
            },
            rows={
                "basis": "measured", "data": "the two tokenizers", "before": len(self.base), "after": vocab_size,
                "kept": sum(i is not None for i in map(source.tokenizer.token_to_id, self.new.get_vocab())),
                "new": {kind: sum(token.kind == kind for token in new_tokens) for kind in KINDS},
            },
            tokens={
                "basis": "measured", "data": data, "requests": len(documents),
                "total": counts.total(),
                "fields": counts.fields(),
                "encoder": self.learned.selection.encoder if self.learned.selection else "base",
                "by_own_encoder": n_own,
                "saving_interval": saving_interval(counts.generated),
                "remaining": self._remaining,
                "other_scripts": growth_by_script(source.tokenizer, backend),
                "image_tokens": n_image_tokens,
            },
            cost=costs,
            sources={"basis": "estimated", "data": data, "points": sources},
            curve={"basis": "estimated", "data": training, "points": self._curve(sources)},
            protected={"basis": "measured", "data": training, "keys": self._protected()},
            exceptions={
                "basis": "measured", "data": data, "crossed_boundaries": counts.exceptions["crossed_boundaries"],
                "crossed_values": counts.exceptions["crossed_values"],
                "split_decisions": counts.exceptions["split_decisions"],
            },
            example=self._example(example, kinds),
            parameters=self.shape and {  # type: ignore[arg-type]
                "basis": "estimated", "data": "the model's config",
                **pair(self.shape.n_parameters(self.shape.n_head_rows), self.shape.n_parameters(vocab_size)),
            },
            warnings=self._warnings(counts, data, n_own),
            deployment=deployment_of(self.shape),
            new_tokens=listed,
        )  # fmt: skip

    @cached_property
    def _remaining(self) -> dict[str, float]:
        documents = list(self.base_encoder.documents[:_N_EXPLAINED])
        return remaining_shares(documents, untruncated(self.new.backend_tokenizer), self.learned.protections)

    def _costs(self, counts: TokenCounts, n_requests: int, data: str) -> tuple[sections.Cost, dict[str, float]]:
        """The cost section, and each source's saving as a share of the cost before."""
        prices = self.config.prices
        factor = head_factor(prices, self.shape, len(self.base), len(self.new))
        if factor is not None and self.config.method == CONTROL:
            factor = 1
        before, after = counts.costs(prices, factor)
        fixed = _fixed_roles(_first_examples(self.corpus.learning))
        saved = dict.fromkeys(KINDS, 0.0)
        for (name, kind), n_tokens in counts.saved.items():
            if name not in fixed:
                saved[kind] += n_tokens * prices.of(name)
        saved["fixed_system"] = sum((counts.before[role] - counts.after[role]) * prices.of(role) for role in fixed)
        saved["head"] = cost(counts.after, prices) - after
        saved["cuts_and_pruning"] = before - after - sum(saved.values())
        scale = 1000 / n_requests
        section: sections.Cost = {
            "basis": "estimated",
            "data": data,
            "prices": asdict(prices),
            "head_factor": factor,
            "per_1000_requests": pair(before * scale, after * scale),
            "fixed_system_saving_per_1000_requests": round(saved["fixed_system"] * scale) if fixed else None,
        }
        if fixed and self.config.resolved_preset.is_for_training and not self.config.learn_prompts:
            left = sum(counts.after[role] * prices.of(role) for role in fixed)
            section["learn_prompts_saving_per_1000_requests"] = round(left * scale)
        return section, {name: round(value / (before or 1), 5) for name, value in saved.items()}

    def _curve(self, sources: dict[str, float]) -> list[list[float]]:
        """(size, share of the cost saved), were the least valuable tokens given up one by one."""
        selection = self.learned.selection
        if selection is None or selection.token_values is None:
            return []
        values = np.sort(selection.token_values)[: len(self.new) - 1]
        lost = np.concatenate(([0], np.cumsum(values)))
        vocab_size = len(self.new)
        final_saving = sum(sources.values()) - sources["head"]
        sizes = np.unique(np.geomspace(vocab_size - len(values), vocab_size, 40).round().astype(int))
        points = [[int(size), round(float(final_saving - lost[vocab_size - size]), 5)] for size in sizes]
        return [point for point in points if point[1] >= min(final_saving, 0)]

    def _protected(self) -> list[sections.ProtectedKey]:
        return [
            {
                "key": key.key,
                "kind": key.kind,
                "reason": key.reason,
                "uses": key.n_uses,
                "values": sorted({text for _, _, text in key.decisions}),
            }
            for key in self.learned.protections.keys
        ]

    def _example(self, given: str | None, new_ids: Collection[int]) -> sections.ShownText:
        """The user's text, or else a made-up answer, split both ways."""
        documents = list(self.base_encoder.documents[:_N_SAMPLED])
        text = given or (_sample_answer(documents, self.new, new_ids, self.learned.protections) if new_ids else "")
        before = split_text(self.base, text)
        after = split_text(self.new, text)
        return {"from_user": bool(given), "is_whole_answer": not given, "before": before, "after": after}

    def _shortfall(self, counts: TokenCounts) -> Iterator[str]:
        """Say plainly where text gets longer, or where little is saved, and why."""
        written = "assistant" if counts.before["assistant"] else "text"
        n_pruned = len(self.base) - len(self.new) + len(self.learned.new_tokens)
        for role, name in ((written, "answers" if written == "assistant" else "texts"), ("user", "users' messages")):
            growth = -saving(pair(counts.before[role], counts.after[role]))
            if growth > (_LOSS if role == written else _LITTLE):
                cause = (
                    f"They use some of the {n_pruned:,} tokens that were pruned. Raise vocab_size, up to "
                    f"{len(self.base):,}, or add training data that is like them."
                    if self._uses_pruned_tokens(role)
                    else "The boundaries around protected values cut some of the base's tokens. Add data, so that "
                    "the text between them fuses."
                )
                yield f"This is a loss: {name} take {growth:.1%} more tokens than in the base. {cause}"
        saved = saving(pair(counts.before[written], counts.after[written]))
        if -_LOSS <= saved < _LITTLE:
            rules, n_examples = self.config.resolved_preset, len(self.corpus.learning)
            if is_all_labels(self._remaining):
                cause = "Each label is one token already, so nothing is left to fuse."
            elif n_examples < 4 * rules.min_examples:
                cause = (
                    f"A new token must occur in {rules.min_examples} examples, and there are {n_examples:,}. Add data."
                )
            elif rules.is_for_training:
                cause = "Little of what the model writes is repeated. More examples would show more phrases that are."
            else:
                cause = "Little of the text repeats. Add data, or raise the budgets."
            amount = "under 1%" if saved < 0.01 else f"only {saved:.0%}"
            yield f"The new vocabulary saves {amount} of the {'answer ' * (written == 'assistant')}tokens. {cause}"

    def _uses_pruned_tokens(self, role: str) -> bool:
        documents = self.base_encoder.documents[:_N_SAMPLED]
        texts = [text[:10_000] for document in documents for name, text in document.parts if name == role]
        encodings = self.base_encoder.tokenizer.encode_batch(texts, add_special_tokens=False)
        return any(self.new.backend_tokenizer.token_to_id(token) is None for each in encodings for token in each.tokens)

    def _warnings(self, counts: TokenCounts, data: str, n_own: int | None) -> list[str]:
        warnings = [
            f"In {data}, {text} {counts.exceptions[name]:,} times."
            for name, text in _EXCEPTIONS.items()
            if counts.exceptions[name]
        ]
        if not self.corpus.held_out:
            warnings.append(
                "No example was held out, so the savings are on training examples and too high. Pass evaluation data."
            )
        if self.config.method != CONTROL:
            warnings += self._shortfall(counts)
        if n_own:
            warnings.append(
                f"`tokenizers` cannot run this method's own encoder, so the file holds the closest that it can. In "
                f"{data}, the file gives {counts.after.total():,} tokens and the method's own {n_own:,}: a difference "
                f"of {counts.after.total() / n_own - 1:+.2%}."
            )
        if marker := self.corpus.guessed_marker:
            warnings.append(
                f"The answers are taken to start after {visible(marker)}, which nearly every text has. If they start "
                "elsewhere, pass response_marker=; if the texts have no prompts, pass an empty one."
            )
        if self.corpus.n_spelling_special:
            warnings.append(
                f"Examples whose own text spells a special token: {self.corpus.n_spelling_special:,}. It is read as "
                "that token, as in the base, and is part of no new one. Escape it if it is meant as plain text."
            )
        if self.config.resolved_preset.warning and self.config.method != CONTROL:
            warnings.append(self.config.resolved_preset.warning)
        return warnings


def examples_to_measure(corpus: Corpus) -> DocumentStore:
    return corpus.held_out or _first_examples(corpus.learning)


def _first_examples(documents: DocumentStore) -> DocumentStore:
    return documents[:MAX_HELD_OUT].head(_MAX_TRAINING_BYTES_MEASURED)


def _fixed_roles(documents: DocumentStore) -> list[str]:
    """Those whose text a prefix cache would hold: one system prompt for nearly all, and tool definitions that recur."""
    prompts = Counter(text for document in documents for name, text in document.parts[:1] if name == "system")
    tools = Counter(text for document in documents for name, text in document.parts if name == "tool")
    n_recurring = sum(n * len(text) for text, n in tools.items() if n > 1)
    is_fixed = {
        "system": any(n >= BOILERPLATE_SHARE * len(documents) for n in prompts.values()),
        "tool": n_recurring > BOILERPLATE_SHARE * sum(n * len(text) for text, n in tools.items()),
    }
    return [role for role in is_fixed if is_fixed[role]]


def _sample_answer(documents: Sequence[Document], new: Any, new_ids: Collection[int], protections: Protections) -> str:
    """Make up an answer for the report to show: a typical one's format, with none of the text that is its own.

    What stays is published anyway: the new tokens, the keys and the decisions. Marks stay too.
    """
    answers = [
        protections.scanner.added.sub("", document.text[start : min(end, start + 4 * _MAX_CHARACTERS)]).lstrip("\n")
        for document in documents
        for start, end in document.answers()[-1:] or [(0, _MAX_CHARACTERS // 2)] * document.is_plain
    ]
    answers = sorted(filter(str.strip, answers), key=len)
    if not answers:
        return ""
    short = [answer for answer in answers if len(answer) <= _MAX_CHARACTERS] or answers[:1]
    answer = short[len(short) // 2]
    ids, spans = spans_of(new.backend_tokenizer.encode(answer, add_special_tokens=False))
    in_new = {at for i, span in zip(ids, spans, strict=True) if i in new_ids for at in range(*span)}
    named = [text for key in protections.keys for text in (key.key, *(label for *_, label in key.decisions))]
    public = {match[0] for match in _WORD.finditer(" ".join([*named, "true false null"]))}
    words = cycle(_FILLER.split())
    digits = cycle("123456789")

    def replacement(match: regex.Match[str]) -> str:
        if not match.lastindex or match[0] in public or in_new.issuperset(range(*match.span())):
            return match[0]
        if match[1]:
            return "".join(next(digits) for _ in match[1])
        return next(words).title() if match[0][0].isupper() else next(words)

    return _WORD.sub(replacement, answer)
