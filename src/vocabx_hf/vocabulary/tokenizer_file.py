"""Write the result as a tokenizer.json: the base's BPE, with cuts and a trie of macros in front of it."""

from __future__ import annotations

import copy
import json
from typing import Any

from tokenizers import Tokenizer

from vocabx_hf.corpus.patterns import END, START, trie
from vocabx_hf.vocabulary.base import Base
from vocabx_hf.vocabulary.choice import Choice
from vocabx_hf.vocabulary.cuts import Cuts
from vocabx_hf.vocabulary.spelling import byte_tokens
from vocabx_hf.vocabulary.splitters import steps_of


def assemble(base: Base, cuts: Cuts, choice: Choice, boundary: str) -> Tokenizer:
    """Rows are in this order: the method's tokens, decisions, and added tokens that those lack."""
    vocab = {
        token: i for i, token in enumerate(dict.fromkeys([*choice.tokens, *map(base.spell, sorted(cuts.decisions))]))
    }
    ids = dict(vocab)
    for token in base.added:
        ids.setdefault(token["content"], len(ids))
    model = {**base.spec["model"], "vocab": vocab, "merges": choice.merges, "ignore_merges": True, "dropout": None}
    if choice.encoder == "fewest_tokens":
        model = _fewest_tokens(base, list(vocab))
    spec = {
        **base.spec,
        "added_tokens": [{**token, "id": ids[token["content"]]} for token in base.added],
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": _pre_tokenizers(base, cuts, choice, boundary)},
        "post_processor": _renumbered(base.spec["post_processor"], ids),
        "model": model,
    }
    return Tokenizer.from_str(json.dumps(spec))


def _fewest_tokens(base: Base, tokens: list[str]) -> dict[str, Any]:
    """Unigram, with scores that differ only enough to give ties to the earlier rows. Whole numbers survive JSON.

    It falls back to bytes only if it has an unknown token, which it then never writes.
    """
    unknown = None if base.byte_level else tokens.index(byte_tokens(False)[0xFF])
    vocab = [[token, -1e8 - row] for row, token in enumerate(tokens)]
    return {"type": "Unigram", "unk_id": unknown, "vocab": vocab, "byte_fallback": not base.byte_level}


def _pre_tokenizers(base: Base, cuts: Cuts, choice: Choice, boundary: str) -> list[dict[str, Any]]:
    words = [choice.pattern or base.pattern]
    if choice.encoder == "across_words":
        words = [] if base.byte_level else ["<(?=0x)"]  # No piece may spell a fallback byte.
    if choice.macros:
        words.insert(0, f"{boundary}{trie(choice.macros)}{boundary}")
    if cuts.decisions:
        # Only as a whole piece, so that the grade 120 does not change how 120 splits elsewhere.
        words.insert(0, f"{START}{trie(cuts.decisions)}{END}")
    splits = [
        {
            "type": "Split",
            "pattern": {"Regex": pattern if base.byte_level else pattern.replace(" ", "▁")},
            "behavior": "Isolated",
            "invert": False,
        }
        for pattern in (cuts.pattern, "|".join(words))
        if pattern
    ]
    if not base.byte_level:
        return [*base.metaspace, *splits]
    return [
        *splits,
        {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False},
    ]


def _renumbered(post_processor: dict[str, Any] | None, ids: dict[str, int]) -> dict[str, Any] | None:
    """A post-processor holds the ids of the tokens that it adds, such as BOS."""
    post_processor = copy.deepcopy(post_processor)
    for step in steps_of(post_processor, "processors"):
        for special in step.get("special_tokens", {}).values():
            special["ids"] = [ids[token] for token in special["tokens"]]
        for name in ("sep", "cls"):
            if name in step:
                step[name] = [step[name][0], ids[step[name][0]]]
    return post_processor
