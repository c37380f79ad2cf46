"""Run every method on the same examples, held-out split and vocabulary size."""

import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from vocabx_hf.corpus.rendering.render import Renderer
from vocabx_hf.corpus.split import make_corpus
from vocabx_hf.errors import VocabXError
from vocabx_hf.options import VocabXConfig
from vocabx_hf.prices import head_factor
from vocabx_hf.progress import track
from vocabx_hf.registry import METHODS
from vocabx_hf.vocabulary.learner import Learner
from vocabx_hf.vocabulary.token_counts import BaseEncoder, count_tokens

# The share of the vocabulary that SuperBPE does best to spend across words, on validation text.
_TUNED_SUPERBPE_SHARE = 0.7


def compare(
    learner: Learner, examples: Iterable[Any], eval_examples: Iterable[Any] | None, methods: Sequence[str] = ()
) -> dict[str, Any]:
    """`methods` picks some of them. The result is what `vocabx compare --json` prints."""
    config, model, base, size = learner.config, learner.model, learner.model.bpe, learner.max_size
    if config.vocab_size == "auto" or config.vocabulary:
        raise VocabXError(
            "Each method learns a vocabulary of one size. Give vocab_size as a number, and no vocabulary."
        )
    variants = [each for method in methods or METHODS for each in _variants(config, method, size)]
    renderer = Renderer(model.tokenizer)
    corpus = make_corpus(examples, eval_examples, renderer, config.seed)
    if not len(corpus.held_out):
        raise VocabXError("No example could be held out to compare on. Give 50 distinct ones or more, or --eval-data.")
    base_vocab, results = base.tokenizer.get_vocab(), []
    for name, variant in track(variants, "Comparing", len(variants)):
        began = time.perf_counter()
        learned = Learner(model, variant).learn(corpus.learning, renderer.headers)
        seconds, vocab = time.perf_counter() - began, learned.tokenizer.get_vocab()
        with BaseEncoder(corpus.held_out, base) as base_encoder:
            counts = count_tokens(base_encoder, learned.tokenizer, {})
        factor = head_factor(config.prices, model.shape, base.vocab_size, len(vocab))
        cost_before, cost_after = counts.costs(config.prices, factor)
        results.append({
            "name": name, "method": variant.method, "max_macros": variant.max_macros,
            "total": counts.total(),
            "fields": counts.fields(),
            "by_own_encoder": learned.n_tokens_by_own_encoder(corpus.held_out, base),
            "cost": {"before": cost_before, "after": cost_after},
            "rows": len(vocab), "base_rows_kept": len(vocab.keys() & base_vocab.keys()), "seconds": round(seconds, 1),
        })  # fmt: skip
    return {
        "data": f"{len(corpus.held_out):,} held-out examples",
        "basis": {"tokens": "measured", "cost": "estimated", "seconds": "measured"},
        "ceiling": size,
        "head_counted": factor is not None,
        "methods": results,
    }


def _variants(config: VocabXConfig, method: str, size: int) -> Iterator[tuple[str, VocabXConfig]]:
    """The method as it comes, and at its strongest where that is another setting."""
    min_exposure = config.min_exposure if method == "pruned_bpe" else None
    disabled_rules = config.disabled_rules if method == "vocabx" else ()
    config = replace(config, method=method, vocab_size=size, min_exposure=min_exposure, disabled_rules=disabled_rules)
    yield method, replace(config, max_macros=None) if method == "inplace_bpe" else config
    if method == "inplace_bpe":
        yield "inplace_bpe, across words", replace(config, max_macros=config.max_macros or size)
    if method == "superbpe" and config.max_macros is None:
        yield "superbpe, tuned", replace(config, max_macros=int(_TUNED_SUPERBPE_SHARE * size))
