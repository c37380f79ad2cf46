"""Run every method on the same rows, held-out split and ceiling."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from tokenizers import Tokenizer

from vocabx_hf.corpus.render import Renderer
from vocabx_hf.corpus.shelf import Shelf
from vocabx_hf.corpus.split import make_corpus
from vocabx_hf.errors import VocabXError
from vocabx_hf.options import METHODS, Options
from vocabx_hf.prices import FIELDS, cost, head_factor
from vocabx_hf.progress import track
from vocabx_hf.report import Section
from vocabx_hf.vocabulary.learning import Learner
from vocabx_hf.vocabulary.start import Start
from vocabx_hf.vocabulary.tally import in_batches, n_ending_in, uncut

# Of the ceiling, the share that SuperBPE does best to spend across words, on validation text.
_TUNED_SUPERBPE_SHARE = 0.7


def compare(start: Start, rows: Iterable[Any], eval_rows: Iterable[Any] | None, methods: Sequence[str] = ()) -> Section:
    """`methods` picks some of them. The result is what `vocabx compare --json` prints."""
    options, base = start.options, start.base
    if options.vocab_size == "auto":
        raise VocabXError("The methods are compared under one ceiling. Give vocab_size as a number.")
    variants = [
        (name, variant)
        for method in methods or [method for method in METHODS if method != "none"]
        for name, variant in _variants(options, method, start.learner.ceiling)
    ]
    renderer = Renderer(start.tokenizer)
    corpus = make_corpus(rows, eval_rows, renderer, options.seed)
    if not len(corpus.held_out):
        raise VocabXError("No row could be held out to compare on. Give 50 distinct rows or more, or --eval-data.")
    before, base_vocab = count_fields(base.tokenizer, corpus.held_out), base.tokenizer.get_vocab()

    results = []
    for name, variant in track(variants, "Comparing", len(variants)):
        began = time.perf_counter()
        learnt = Learner(base, variant, start.shape, start.learner.ancestry).learn(corpus.learning, renderer.headers)
        seconds, vocab = time.perf_counter() - began, learnt.tokenizer.get_vocab()
        after = count_fields(learnt.tokenizer, corpus.held_out)
        factor = head_factor(options.prices, start.shape, base.n_rows, len(vocab))
        results.append({
            "name": name, "method": variant.method, "max_macros": variant.max_macros,
            "total": {"before": before.total(), "after": after.total()},
            "fields": {field: {"before": before[field], "after": after[field]} for field in FIELDS if before[field]},
            "by_own_encoder": learnt.n_tokens_by_own_encoder(corpus.held_out, base),
            "cost": {"before": cost(before, options.prices), "after": cost(after, options.prices, factor or 1)},
            "rows": len(vocab), "base_rows_kept": len(vocab.keys() & base_vocab.keys()), "seconds": round(seconds, 1),
        })  # fmt: skip
    return {
        "data": f"{len(corpus.held_out):,} held-out rows",
        "basis": {"tokens": "measured", "cost": "estimated", "seconds": "measured"},
        "ceiling": start.learner.ceiling,
        "head_counted": factor is not None,
        "methods": results,
    }


def _variants(options: Options, method: str, ceiling: int) -> Iterator[tuple[str, Options]]:
    """The method as it comes, and at its strongest where that is another setting."""
    options = replace(options, method=method, min_exposure=options.min_exposure if method == "pruned_bpe" else None)
    yield method, replace(options, max_macros=None) if method == "inplace_bpe" else options
    if method == "inplace_bpe":
        yield "inplace_bpe, across words", replace(options, max_macros=options.max_macros or ceiling)
    if method == "superbpe" and options.max_macros is None:
        yield "superbpe, tuned", replace(options, max_macros=int(_TUNED_SUPERBPE_SHARE * ceiling))


def count_fields(tokenizer: Tokenizer, documents: Shelf) -> Counter[str]:
    tokenizer = uncut(tokenizer)
    counts: Counter[str] = Counter()
    for batch in in_batches(documents):
        plain = [document.text for document in batch if document.is_plain]
        counts["text"] += sum(map(len, tokenizer.encode_batch_fast(plain, add_special_tokens=False)))
        others = [document for document in batch if not document.is_plain]
        encodings = tokenizer.encode_batch([document.text for document in others], add_special_tokens=False)
        for document, encoding in zip(others, encodings, strict=True):
            ends = [end for _, end in encoding.offsets]
            for field, start, end in document.spans():
                counts[field] += n_ending_in(ends, start, end)
    return counts
