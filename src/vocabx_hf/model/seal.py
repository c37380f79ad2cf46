"""Keep a small adapter from loading on a model with another vocabulary.

An adapter that holds only the new tokens' embeddings fits its original base in every shape, and would answer nonsense
there. So it is saved with the vocabulary's fingerprint in the place of the embedding matrix. Loaders stop at that
tensor's shape, except on a model that was swapped in this process, which compares the fingerprint and drops it.
"""

from __future__ import annotations

from typing import Any

import torch

from vocabx_hf.errors import VocabXError


def fingerprint_tensor(fingerprint: str) -> torch.Tensor:
    return torch.tensor([list(bytes.fromhex(fingerprint))], dtype=torch.float32)


def accept_seal(embedding: torch.nn.Module, fingerprint: str) -> None:
    if not hasattr(embedding, "vocabx_fingerprint"):
        embedding.register_load_state_dict_pre_hook(_check_seal)
    embedding.vocabx_fingerprint = fingerprint


def _check_seal(embedding: torch.nn.Module, tensors: dict[str, Any], prefix: str, *_: Any) -> None:
    found, ours = tensors.get(f"{prefix}weight"), fingerprint_tensor(embedding.vocabx_fingerprint)
    if found is not None and found.shape == ours.shape:
        if not torch.equal(found.float().cpu(), ours):
            raise VocabXError("The adapter was trained with another vocabulary. Use `vocabx export --format merged`.")
        del tensors[f"{prefix}weight"]
