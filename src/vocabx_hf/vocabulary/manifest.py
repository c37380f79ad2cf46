"""What a saved tokenizer records of its making, so that its folder can be checked without the base or the data.

The manifest is stored in tokenizer_config.json under `vocabx`.
"""

from __future__ import annotations

import hashlib
import json
from typing import Any

from tokenizers import Tokenizer

from vocabx_hf.corpus.render import Renderer
from vocabx_hf.errors import VocabXError
from vocabx_hf.report import FORMAT_VERSION
from vocabx_hf.vocabulary.cuts import Cuts
from vocabx_hf.vocabulary.probes import probe_texts
from vocabx_hf.vocabulary.splitters import steps_of

_N_PROBES = 60
_ANSWERS = ("Yes.", '{"a": 1}', "The end", "\nx", "42")


def make_manifest(new: Any, base: Any, cuts: Cuts, renderer: Renderer) -> dict[str, Any]:
    backend, n_rows = new.backend_tokenizer, len(new)
    unchanged = {}
    for text in probe_texts(_N_PROBES):
        tokens = base.tokenize(text)
        nothing_new = None not in map(base.backend_tokenizer.token_to_id, new.tokenize(text))
        if nothing_new and None not in map(backend.token_to_id, tokens) and not cuts.touch(text):
            unchanged[text] = tokens
    return {
        "format_version": FORMAT_VERSION,
        "n_rows": n_rows,
        "fingerprint": fingerprint(backend, n_rows),
        "end_of_turn": next(iter(new.tokenize(renderer.end_of_turn)[-1:]), None),
        "base_tokens": [[text, tokens] for text, tokens in sorted(unchanged.items())],
        "prefixes": [pair for pair in _chat_probes(renderer) if keeps_prefix(base, *pair)],
        "decisions": [[before, piece, after] for piece, (before, after) in sorted(cuts.decisions.items())],
        "copies": [list(example) for example in cuts.copies],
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


def keeps_prefix(tokenizer: Any, prompt: str, whole: str) -> bool:
    prompt_ids, ids = (tokenizer.encode(text, add_special_tokens=False, verbose=False) for text in (prompt, whole))
    return ids[: len(prompt_ids)] == prompt_ids


def fingerprint(tokenizer: Tokenizer, n_rows: int) -> str:
    """A digest of the tokens, merges and patterns. Tokens added later, beyond `n_rows`, leave it alone."""
    spec = json.loads(tokenizer.to_str())
    tokens = [tokenizer.id_to_token(i) for i in range(n_rows)]
    patterns = [step.get("pattern") for step in steps_of(spec["pre_tokenizer"], "pretokenizers")]
    normalisers = [step["type"] for step in steps_of(spec["normalizer"], "normalizers")]
    essence = [tokens, spec["model"].get("merges"), spec["model"].get("ignore_merges"), patterns, normalisers]
    return hashlib.sha256(json.dumps(essence).encode()).hexdigest()
