"""Qwen2, Qwen3, and Qwen3.5 with its layers of linear attention."""

from collections.abc import Iterator
from typing import Any

import torch

from vocabx_hf.exporters.gguf.families.family import Family

# What transformers takes where a config names none. For text alone, any division gives the same positions.
_ROPE_SECTIONS = (11, 11, 10)


class Qwen2(Family):
    name = "qwen2"

    def unsupported(self) -> dict[str, object]:
        is_usual = self.head_dim * self.config.num_attention_heads == self.config.hidden_size
        return super().unsupported() | {"head_dim": not is_usual}


class Qwen3(Family):
    name = "qwen3"

    def unsupported(self) -> dict[str, object]:
        return super().unsupported() | {"attention_bias": self.config.attention_bias}


class Qwen35(Qwen3):
    name = "qwen35"
    local_layers = "linear_attention"

    def unsupported(self) -> dict[str, object]:
        return super().unsupported() | {
            "partial_rotary_factor": False,
            "linear_value_head_dim": self.config.linear_value_head_dim != self.config.linear_key_head_dim,
        }

    def add_settings(self, writer: Any) -> None:
        super().add_settings(writer)
        config = self.config
        writer.add_rope_dimension_sections([*self.rope().get("mrope_section", _ROPE_SECTIONS), 0])
        writer.add_full_attention_interval(self.period)
        # llama.cpp keeps linear attention's sizes under the names of a state-space model's.
        writer.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
        writer.add_ssm_state_size(config.linear_key_head_dim)
        writer.add_ssm_group_count(config.linear_num_key_heads)
        writer.add_ssm_time_step_rank(config.linear_num_value_heads)
        writer.add_ssm_inner_size(config.linear_num_value_heads * config.linear_value_head_dim)

    def tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        for name, weight in super().tensors():
            yield name, weight.squeeze(1) if "conv1d" in name else weight

    def renamed(self, name: str) -> str:
        return super().renamed(name).replace("dt_bias", "dt_proj.bias")

    def converted(self, name: str, weight: torch.Tensor) -> torch.Tensor:
        kind = name.removesuffix(".weight").removesuffix(".bias").split(".")[-1]
        n_values = self.config.linear_num_value_heads * self.config.linear_value_head_dim
        if kind in ("attn_qkv", "ssm_conv1d"):  # The queries and keys come first.
            return torch.cat((weight[:-n_values], self._by_turns(weight[-n_values:])))
        if kind in ("attn_gate", "ssm_alpha", "ssm_beta", "ssm_dt"):
            return self._by_turns(weight)
        if kind == "ssm_a":  # transformers stores the logarithm of the decay.
            return -self._by_turns(weight).exp()
        if kind == "ssm_out":
            return self._by_turns(weight.T).T
        return weight + 1 if kind.endswith("norm") and kind != "ssm_norm" else weight

    def _by_turns(self, rows: torch.Tensor) -> torch.Tensor:
        """transformers keeps together the value heads that share a key head. llama.cpp takes one of each in turn."""
        n_keys, n_values = self.config.linear_num_key_heads, self.config.linear_num_value_heads
        return rows.reshape(n_keys, n_values // n_keys, -1).transpose(0, 1).reshape(rows.shape)


class Qwen35Moe(Qwen35):
    name = "qwen35moe"

    @property
    def mlp_size(self) -> int:
        return int(self.config.shared_expert_intermediate_size)

    def add_settings(self, writer: Any) -> None:
        super().add_settings(writer)
        writer.add_expert_count(self.config.num_experts)
        writer.add_expert_used_count(self.config.num_experts_per_tok)
        writer.add_expert_feed_forward_length(self.config.moe_intermediate_size)
        writer.add_expert_shared_feed_forward_length(self.mlp_size)

    def tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        for name, weight in super().tensors():
            yield name, weight.squeeze(0) if "ffn_gate_inp_shexp" in name else weight
