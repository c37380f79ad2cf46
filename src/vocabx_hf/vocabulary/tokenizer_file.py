"""Write the result as a tokenizer.json: the base's BPE, with cuts and a trie of macros in front of it."""

from __future__ import annotations

import copy
import json
from typing import Any

from tokenizers import Tokenizer

from vocabx_hf.vocabulary.base import Base
from vocabx_hf.vocabulary.cuts import Cuts
from vocabx_hf.vocabulary.patterns import END, START, trie
from vocabx_hf.vocabulary.selection import Selection
from vocabx_hf.vocabulary.splitters import steps_of


def assemble(base: Base, cuts: Cuts, selection: Selection, boundary: str) -> Tokenizer:
    """Rows are in this order: kept tokens, subwords, macros, decisions, and added tokens that the BPE lacks."""
    tokens = [token for token, kept in zip(base.tokens, selection.kept.tolist(), strict=True) if kept]
    tokens += [new.token for new in (*selection.subwords, *selection.macros.values())]
    tokens += map(base.spell, sorted(cuts.decisions))
    vocab = {token: i for i, token in enumerate(dict.fromkeys(tokens))}
    ids = dict(vocab)
    for token in base.added:
        ids.setdefault(token["content"], len(ids))

    base_merges = base.merges[base.merges_within(selection.kept)].tolist()
    merges = [(base.tokens[left], base.tokens[right]) for left, right, _ in base_merges] + selection.merges
    spec = {
        **base.spec,
        "added_tokens": [{**token, "id": ids[token["content"]]} for token in base.added],
        "pre_tokenizer": {
            "type": "Sequence",
            "pretokenizers": _pre_tokenizers(base, cuts, selection, boundary),
        },
        "post_processor": _renumbered(base.spec["post_processor"], ids),
        "model": {
            **base.spec["model"],
            "vocab": vocab,
            "merges": merges,
            "ignore_merges": True,
            "dropout": None,
        },
    }
    return Tokenizer.from_str(json.dumps(spec))


def _pre_tokenizers(base: Base, cuts: Cuts, selection: Selection, boundary: str) -> list[dict[str, Any]]:
    words = [base.pattern]
    if selection.macros:
        words.insert(0, f"{boundary}{trie(selection.macros)}{boundary}")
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
