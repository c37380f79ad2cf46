"""Add to an adapted model's vocabulary what new data needs. Every earlier token keeps its id.

The method chooses tokens for the new data as if there were no earlier ones. Most of them repeat what the model has, or
cut the same phrases a little differently. So each is tried beside the earlier tokens, and stays only if it saves more.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any

from tokenizers import Encoding, Tokenizer

from vocabx_hf.corpus.documents import DocumentStore
from vocabx_hf.errors import VocabXError
from vocabx_hf.hints import FastTokenizer
from vocabx_hf.options import VocabXConfig
from vocabx_hf.protection.boundaries import ForcedBoundaries
from vocabx_hf.registry import CONTROL
from vocabx_hf.report import Report, saving, visible
from vocabx_hf.tokenizer.base import BaseBpe
from vocabx_hf.tokenizer.checks import value_error
from vocabx_hf.tokenizer.earlier import EarlierVocabulary
from vocabx_hf.tokenizer.manifest import keeps_prefix
from vocabx_hf.vocabulary.assemble import assemble
from vocabx_hf.vocabulary.methods import NewToken, Selection
from vocabx_hf.vocabulary.token_counts import in_batches

# Each trial encodes this much text, in a few seconds. A phrase that it seldom shows is not worth a token.
_TRIED_BYTES = 8 << 20
# A lead of this share of the base's tokens is worth giving up the old ids for.
_CLEAR_LEAD = 0.05


def check_options(earlier: EarlierVocabulary, config: VocabXConfig) -> None:
    if config.method not in ("vocabx", CONTROL):
        raise VocabXError(f"method={config.method!r} cannot add to an adapted model's tokens. Start from its base.")
    for token in earlier.report.new_tokens:
        if config.excludes(token.text):
            raise VocabXError(
                f"An adapted model keeps all of its tokens, and {visible(token.text)} holds an excluded string. Start "
                "again from the base model."
            )


def with_earlier_boundaries(earlier: EarlierVocabulary, new: ForcedBoundaries) -> ForcedBoundaries:
    """The earlier pattern is tried first, so that the text that the model knows splits as it did."""
    patterns = [earlier.boundary_pattern]
    if new.pattern not in earlier.boundary_pattern:
        patterns.append(new.pattern)
    copies = {*new.copies, *map(tuple, earlier.manifest["copies"])}
    return ForcedBoundaries("|".join(filter(None, patterns)), new.decisions | earlier.decisions, sorted(copies))


def grown_selection(
    earlier: EarlierVocabulary,
    fresh: Selection,
    base: BaseBpe,
    boundaries: ForcedBoundaries,
    documents: DocumentStore,
    config: VocabXConfig,
) -> Selection:
    """The earlier tokens, and after them those of `fresh` that pay."""
    vocab = earlier.tokenizer.get_vocab()
    unchanged = Selection(
        tokens=sorted(vocab, key=vocab.get),
        merges=earlier.merges,
        new_tokens=_earlier_tokens(earlier),
        macros=earlier.macros,
        tails=earlier.tails,
        splits_words=fresh.splits_words or earlier.report.options["preset"] == "max",
        within_clauses=fresh.within_clauses or earlier.within_clauses,
    )
    if "growth" in config.disabled_steps:
        return unchanged
    unknown = {token.token: token for token in fresh.new_tokens if token.token not in vocab}

    def extended(macros: list[str], tails: list[str]) -> Selection:
        tokens = [base.to_token_string(text) for text in (*macros, *tails)]
        return replace(
            unchanged,
            tokens=unchanged.tokens + tokens,
            new_tokens=unchanged.new_tokens + [unknown[token] for token in tokens],
            macros=unchanged.macros + macros,
            tails=unchanged.tails + tails,
        )

    macros = [text for text in dict.fromkeys(fresh.macros) if base.to_token_string(text) in unknown]
    if config.max_macros is not None:
        macros.sort(key=lambda text: -unknown[base.to_token_string(text)].gain)
        macros = macros[: max(config.max_macros - len(earlier.macros), 0)]

    sample = documents.head(_TRIED_BYTES)
    before = assemble(base, boundaries, unchanged, unchanged.splits_words)
    # Without one macro, its neighbours may save less. So this goes on until all pay.
    while macros:
        after = assemble(base, boundaries, extended(macros, []), unchanged.splits_words)
        tokens = _tokens_that_pay(before, after, sample, config.resolved_preset.min_examples)
        paying = [text for text in macros if base.to_token_string(text) in tokens]
        if paying == macros:
            break
        macros = paying

    tails = [text for text in fresh.tails if base.to_token_string(text) in unknown]
    return extended(macros, [tail for tail in tails if any(macro.endswith(tail) for macro in macros)])


def _earlier_tokens(earlier: EarlierVocabulary) -> list[NewToken]:
    """With their uses and gains in the data that they were learnt from."""
    backend = earlier.tokenizer.backend_tokenizer
    listed = {token.text: token for token in earlier.report.new_tokens}
    tokens = []
    for token in earlier.new_tokens:
        found = listed.get(backend.decode([backend.token_to_id(token)]))
        tokens.append(NewToken(token, found.kind, found.uses, found.gain) if found else NewToken(token, "phrase", 0, 0))
    return tokens


def _tokens_that_pay(before: Tokenizer, after: Tokenizer, documents: DocumentStore, min_examples: int) -> set[str]:
    """Those that only `after` has, that enough examples use, and that save a token for each of so many."""
    known = before.get_vocab()
    n_saved: dict[str, float] = defaultdict(float)
    n_examples: Counter[str] = Counter()
    for batch in in_batches(documents, shown=False):
        texts = [document.text for document in batch]
        encodings = [tokenizer.encode_batch(texts, add_special_tokens=False) for tokenizer in (before, after)]
        for old, new in zip(*encodings, strict=True):
            n_examples.update({token for token in new.tokens if token not in known})
            for n_old, tokens in _stretches(old, new):
                added = [token for token in tokens if token not in known]
                for token in added:
                    n_saved[token] += (n_old - len(tokens)) / len(added)
    return {token for token in n_examples if min(n_examples[token], n_saved[token]) >= min_examples}


def _stretches(old: Encoding, new: Encoding) -> Iterator[tuple[int, list[str]]]:
    """For each stretch between two places where both cut the text: how many tokens `old` has there, and `new`'s."""
    n_old_by_end = {end: n for n, (_, end) in enumerate(old.offsets, 1)}
    n_new_by_end = {end: n for n, (_, end) in enumerate(new.offsets, 1)}
    cuts = [(n_old_by_end[end], n_new) for end, n_new in n_new_by_end.items() if end in n_old_by_end]
    tokens = new.tokens
    for (old_start, new_start), (old_end, new_end) in pairwise([(0, 0), *cuts]):
        yield old_end - old_start, tokens[new_start:new_end]


def grown_manifest(earlier: EarlierVocabulary, new: FastTokenizer, manifest: dict[str, Any]) -> dict[str, Any]:
    """Of the probes that `verify` replays, those stay that hold under the two sets of boundaries together."""
    if len(new) == len(earlier.tokenizer):
        return dict(earlier.manifest)
    return manifest | {
        "base_tokens": [pair for pair in earlier.manifest["base_tokens"] if new.tokenize(pair[0]) == pair[1]],
        "prefixes": [pair for pair in manifest["prefixes"] if keeps_prefix(new, *pair)],
        "decisions": [each for each in manifest["decisions"] if not value_error(new, "decision", *each)],
        "copies": [each for each in manifest["copies"] if not value_error(new, "copy", *each)],
    }


def complete_report(report: Report, earlier: Report, afresh: Report, has_real_base: bool) -> None:
    """Make it a report against the original base. `afresh` is that of a vocabulary with no earlier tokens."""
    report.base = earlier.base
    report.rows["before"] = earlier.rows["before"]
    report.rows["kept"] = earlier.rows["kept"]
    report.deployment = earlier.deployment or report.deployment
    if not has_real_base:  # It would take fewer tokens for the words that were pruned.
        report.tokens["basis"] = "estimated"

    saved = saving(report.written_tokens)
    saved_afresh = saving(afresh.written_tokens)
    if saved_afresh - saved > _CLEAR_LEAD:
        report.warnings.append(
            f"Starting again from {earlier.base['name']} would save {saved_afresh:.0%} of the tokens that the model "
            f"writes, where the grown vocabulary saves {saved:.0%}. Every id would change."
        )
