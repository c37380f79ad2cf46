"""Write a selection as a tokenizer.json (docs/format.md), and the manifest that lets it be verified later."""

import copy
import json
from typing import Any

from tokenizers import Tokenizer

from vocabx_hf.corpus.rendering.render import Renderer
from vocabx_hf.errors import VocabXError
from vocabx_hf.protection.boundaries import ForcedBoundaries
from vocabx_hf.report import FORMAT_VERSION
from vocabx_hf.tokenizer import patterns
from vocabx_hf.tokenizer.base import BaseBpe
from vocabx_hf.tokenizer.byte_level import byte_tokens
from vocabx_hf.tokenizer.manifest import WORD_PATTERN_KEY, fingerprint, keeps_prefix
from vocabx_hf.tokenizer.patterns import END, START, trie
from vocabx_hf.tokenizer.pre_tokenizers import steps_of
from vocabx_hf.tokenizer.probes import probe_texts
from vocabx_hf.vocabulary.methods import Selection

_N_PROBES = 60
_ANSWERS = ("Yes.", '{"a": 1}', "The end", "\nx", "42")


def assemble(base: BaseBpe, boundaries: ForcedBoundaries, selection: Selection, splits_words: bool) -> Tokenizer:
    """Ids are in this order: the method's tokens, decisions, and added tokens that those lack."""
    boundary = patterns.boundary(selection.splits_words, by_character=splits_words or bool(selection.pattern))
    if selection.within_clauses:
        boundary = patterns.boundary(False, by_character=True) + patterns.NOT_BETWEEN_DIGITS
    tokens = dict.fromkeys([*selection.tokens, *map(base.to_token_string, sorted(boundaries.decisions))])
    vocab = {token: i for i, token in enumerate(tokens)}
    ids = dict(vocab)
    for token in base.added:
        ids.setdefault(token["content"], len(ids))
    model = {**base.spec["model"], "vocab": vocab, "merges": selection.merges, "ignore_merges": True, "dropout": None}
    if selection.encoder == "fewest_tokens":
        model = _fewest_tokens(base, list(vocab))
    spec = {
        **base.spec,
        "added_tokens": [{**token, "id": ids[token["content"]]} for token in base.added],
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": _pre_tokenizers(base, boundaries, selection, boundary)},
        "post_processor": _renumbered(base.spec["post_processor"], ids),
        "model": model,
    }
    return Tokenizer.from_str(json.dumps(spec))


def _fewest_tokens(base: BaseBpe, tokens: list[str]) -> dict[str, Any]:
    """Unigram, with scores that differ only enough to give ties to the earlier tokens. Whole numbers survive JSON.

    It falls back to bytes only if it has an unknown token, which it then never writes.
    """
    unknown = None if base.byte_level else tokens.index(byte_tokens(False)[0xFF])
    vocab = [[token, -1e8 - i] for i, token in enumerate(tokens)]
    return {"type": "Unigram", "unk_id": unknown, "vocab": vocab, "byte_fallback": not base.byte_level}


def _pre_tokenizers(
    base: BaseBpe, boundaries: ForcedBoundaries, selection: Selection, boundary: str
) -> list[dict[str, Any]]:
    words = [selection.pattern or base.pattern]
    if selection.encoder == "across_words":
        words = [] if base.byte_level else ["<(?=0x)"]  # No pre-token may look like a fallback byte.
    if selection.macros:
        words.insert(0, f"{boundary}{trie(selection.macros)}{boundary}")
    if whole := [*boundaries.decisions, *selection.tails]:
        # Only as a whole pre-token, so that the grade 120 does not change how 120 splits elsewhere.
        words.insert(0, f"{START}{trie(whole)}{END}")
    # The base's pattern would take a whole clause, and pass over the macros in it.
    macros_first = "|".join(words[:-1]) if selection.within_clauses else ""
    steps = [boundaries.pattern, macros_first, "|".join(words)]
    splits = [
        {
            "type": "Split",
            "pattern": {"Regex": pattern if base.byte_level else pattern.replace(" ", "▁")},
            "behavior": "Isolated",
            "invert": False,
        }
        for pattern in steps
        if pattern
    ]
    if not base.byte_level:
        return [*base.metaspace, *splits]
    return [*splits, {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}]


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


def make_manifest(
    new: Any, base: Any, word_pattern: str, boundaries: ForcedBoundaries, renderer: Renderer
) -> dict[str, Any]:
    backend, vocab_size = new.backend_tokenizer, len(new)
    unchanged = {}
    for text in probe_texts(_N_PROBES):
        tokens = base.tokenize(text)
        nothing_new = None not in map(base.backend_tokenizer.token_to_id, new.tokenize(text))
        if nothing_new and None not in map(backend.token_to_id, tokens) and not boundaries.touch(text):
            unchanged[text] = tokens
    return {
        "format_version": FORMAT_VERSION,
        "n_rows": vocab_size,
        WORD_PATTERN_KEY: word_pattern,
        "fingerprint": fingerprint(backend, vocab_size),
        "end_of_turn": next(iter(new.tokenize(renderer.end_of_turn)[-1:]), None),
        "base_tokens": [[text, tokens] for text, tokens in sorted(unchanged.items())],
        "prefixes": [pair for pair in _chat_probes(renderer) if keeps_prefix(base, *pair)],
        "decisions": [[before, text, after] for text, (before, after) in sorted(boundaries.decisions.items())],
        "copies": [list(example) for example in boundaries.copies],
    }


def _chat_probes(renderer: Renderer) -> list[list[str]]:
    """(prompt, prompt and answer) for a few made-up chats, thinking on and off."""
    pairs = set()
    question = [{"role": "user", "content": "Why?"}]
    for answer in _ANSWERS:
        for thinking in (True, False):
            try:
                prompt = renderer.apply(question, True, enable_thinking=thinking)
                chat = [*question, {"role": "assistant", "content": answer}]
                pairs.add((prompt, renderer.apply(chat, enable_thinking=thinking)))
            except VocabXError:
                return []
    return sorted(map(list, pairs))
