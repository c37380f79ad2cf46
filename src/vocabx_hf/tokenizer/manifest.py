"""What a saved tokenizer records of its making, so that its folder can be checked without the base or the data.

The manifest is stored in tokenizer_config.json under `vocabx`.
"""

from __future__ import annotations

import hashlib
import json
from typing import Any

from tokenizers import Tokenizer

from vocabx_hf.hints import FastTokenizer
from vocabx_hf.registry import CONTROL
from vocabx_hf.tokenizer.pre_tokenizers import steps_of

MANIFEST_KEY = "vocabx"
# Under that key in config.json: digests of the new embeddings and of the other weights, as the swap left them.
AT_SWAP_KEY = "at_swap"
# And once it has been trained on other splits of its text than its tokenizer's own.
ANY_SPLIT_KEY = "trained_on_other_splits"
# In the manifest: the base's word pattern, which runtimes that ignore our macros apply. Earlier folders lack it.
WORD_PATTERN_KEY = "word_pattern"
# In that of a control that began as an adapted model: the tokens that it has, and splits no text into.
RESTING_KEY = "resting"


def manifest_of(tokenizer: FastTokenizer) -> dict[str, Any]:
    """The manifest of a tokenizer of ours; empty for any other."""
    return getattr(tokenizer, "init_kwargs", {}).get(MANIFEST_KEY, {})


def is_adapted(tokenizer: FastTokenizer) -> bool:
    """A control has a manifest too, but its vocabulary is its base's, so it can be adapted like any fine-tune."""
    return manifest_of(tokenizer).get("method", CONTROL) != CONTROL


def extends(new: Tokenizer, earlier: Tokenizer) -> bool:
    """Whether each earlier token has its id still."""
    return earlier.get_vocab().items() <= new.get_vocab().items()


def keeps_prefix(tokenizer: FastTokenizer, prompt: str, whole: str) -> bool:
    prompt_ids, ids = (tokenizer.encode(text, add_special_tokens=False, verbose=False) for text in (prompt, whole))
    return ids[: len(prompt_ids)] == prompt_ids


def fingerprint(tokenizer: Tokenizer, vocab_size: int) -> str:
    """A digest of the tokens, merges and patterns. Tokens added later, beyond `vocab_size`, leave it alone."""
    spec = json.loads(tokenizer.to_str())
    tokens = [tokenizer.id_to_token(i) for i in range(vocab_size)]
    patterns = [step.get("pattern") for step in steps_of(spec["pre_tokenizer"], "pretokenizers")]
    normalisers = [step["type"] for step in steps_of(spec["normalizer"], "normalizers")]
    essence = [tokens, spec["model"].get("merges"), spec["model"].get("ignore_merges"), patterns, normalisers]
    return hashlib.sha256(json.dumps(essence).encode()).hexdigest()
