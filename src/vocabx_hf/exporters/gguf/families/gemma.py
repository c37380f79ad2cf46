"""The text models of Gemma 3 and Gemma 4, most of whose layers attend within a window."""

from collections.abc import Iterator
from typing import Any

import torch

from vocabx_hf.exporters.gguf.families.family import Family

_N_LAYERS_OF_27B = 62
_SECTIONS = ("channel", "tool_call", "tool_response")
# Divided by this, a frequency of RoPE turns nothing.
_UNTURNED = 1e30
# Gemma 4's weights that have no suffix, or that llama.cpp reads as a scale of another.
_RENAMED = {
    "layer_scalar": "layer_scalar.weight",
    "router.scale": "router.proj.scale",
    "router.per_expert_scale": "experts.down_proj.scale",
}


class _Gemma(Family):
    def unsupported(self) -> dict[str, object]:
        config = self.config
        return super().unsupported() | {
            "activation": config.hidden_activation != "gelu_pytorch_tanh",
            "attention_bias": config.attention_bias,
            "scaled RoPE in sliding layers": self.rope("sliding_attention")["rope_type"] != "default",
            # That among an image's tokens does not concern the text.
            "use_bidirectional_attention": config.use_bidirectional_attention not in (None, False, "vision"),
            "lack of a full_attention layer": "full_attention" not in config.layer_types,
        }

    def add_settings(self, writer: Any) -> None:
        super().add_settings(writer)
        writer.add_sliding_window(self.config.sliding_window)
        writer.add_rope_freq_base_swa(self.rope("sliding_attention")["rope_theta"])
        if self.config.final_logit_softcapping:
            writer.add_final_logit_softcapping(self.config.final_logit_softcapping)


class Gemma3(_Gemma):
    name = "gemma3"
    local_layers = "sliding_attention"

    def unsupported(self) -> dict[str, object]:
        return super().unsupported() | {"attn_logit_softcapping": self.config.attn_logit_softcapping}

    def add_settings(self, writer: Any) -> None:
        super().add_settings(writer)
        writer.add_sliding_window_pattern(self.period)

    def converted(self, name: str, weight: torch.Tensor) -> torch.Tensor:
        config = self.config
        if name.endswith("attn_q_norm.weight"):  # It has no setting for the attention's scale, and goes by the size.
            is_27b = config.num_hidden_layers == _N_LAYERS_OF_27B
            assumed = config.hidden_size // config.num_attention_heads if is_27b else self.head_dim
            return (weight + 1) * (assumed / config.query_pre_attn_scalar) ** 0.5
        return weight + 1 if name.endswith("norm.weight") else weight


class Gemma4(_Gemma):
    name = "gemma4"
    rope_types = ("proportional",)
    shown_tokens = (
        *(f"<|{name}>" for name in _SECTIONS),
        *(f"<{name}|>" for name in _SECTIONS),
        '<|"|>',
    )

    def unsupported(self) -> dict[str, object]:
        return super().unsupported() | {
            "layer_types": False,  # The file lists each layer's.
            "partial_rotary_factor": self.rope("sliding_attention").get("partial_rotary_factor", 1) != 1,
            "scaled RoPE": self.rope().get("factor", 1) != 1,
        }

    def add_settings(self, writer: Any) -> None:
        super().add_settings(writer)
        config = self.config
        writer.add_sliding_window_pattern([kind == "sliding_attention" for kind in config.layer_types])
        writer.add_shared_kv_layers(config.num_kv_shared_layers)
        writer.add_embedding_length_per_layer_input(config.hidden_size_per_layer_input or 0)
        if config.enable_moe_block:
            writer.add_expert_count(config.num_experts)
            writer.add_expert_used_count(config.top_k_experts)
            writer.add_expert_feed_forward_length(config.moe_intermediate_size)

    def add_layer_sizes(self, writer: Any) -> None:
        """They differ from layer to layer, so they are read off the layers."""
        layers, n_heads = self.decoder.layers, self.config.num_attention_heads
        writer.add_feed_forward_length([layer.mlp.intermediate_size for layer in layers])
        writer.add_head_count_kv([n_heads // layer.self_attn.num_key_value_groups for layer in layers])
        head_dims = {layer.self_attn.layer_type: layer.self_attn.head_dim for layer in layers}
        for add in (writer.add_key_length, writer.add_value_length, writer.add_rope_dimension_count):
            add(head_dims["full_attention"])
        for add in (writer.add_key_length_swa, writer.add_value_length_swa, writer.add_rope_dimension_count_swa):
            add(head_dims.get("sliding_attention", head_dims["full_attention"]))

    def tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        yield from super().tensors()
        # Under full attention only some of a head's dimensions turn. llama.cpp divides each frequency by a factor.
        turns = self.decoder.rotary_emb.full_attention_inv_freq > 0
        yield "rope_freqs.weight", torch.where(turns, 1.0, _UNTURNED)

    def renamed(self, name: str) -> str:
        for ours, theirs in _RENAMED.items():
            if name.endswith(ours):
                return name.removesuffix(ours) + theirs
        return super().renamed(name)
