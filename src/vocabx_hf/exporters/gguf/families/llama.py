"""Llama, and the models of its shape, such as SmolLM2."""

from collections.abc import Iterator

import torch

from vocabx_hf.exporters.gguf.families.family import Family


class Llama(Family):
    name = "llama"
    rope_types = (*Family.rope_types, "llama3")

    def tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        yield from super().tensors()
        rope = self.rope()
        if rope["rope_type"] == "llama3":  # llama.cpp divides each frequency by a stored factor.
            plain = rope["rope_theta"] ** -(torch.arange(0, self.head_dim, 2) / self.head_dim)
            yield "rope_freqs.weight", plain / self.decoder.rotary_emb.inv_freq

    def converted(self, name: str, weight: torch.Tensor) -> torch.Tensor:
        if name.split(".")[-2] not in ("attn_q", "attn_k"):
            return weight
        # Its RoPE turns neighbouring dimensions together, where transformers pairs the two halves of a head.
        halves = weight.reshape(-1, 2, self.head_dim // 2, *weight.shape[1:])
        return halves.transpose(1, 2).reshape(weight.shape)
