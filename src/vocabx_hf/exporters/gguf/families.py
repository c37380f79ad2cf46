"""Each family's settings and weights, under the names and in the forms that llama.cpp reads."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import gguf
import torch

from vocabx_hf.errors import VocabXError
from vocabx_hf.hints import Model

# Settings of RoPE that llama.cpp does not read.
_TUNED_ROPE = ("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "partial_rotary_factor")
# What transformers takes where a Qwen3.5 config names none. For text alone, any division gives the same positions.
_ROPE_SECTIONS = (11, 11, 10)
# By this, llama.cpp knows Gemma 3's largest model.
_N_LAYERS_OF_27B = 62
# The parts of a Gemma 4 answer that special tokens open and close.
_SECTIONS = ("channel", "tool_call", "tool_response")
# Divided by this, a frequency of RoPE turns nothing.
_UNTURNED = 1e30
# Gemma 4's weights that have no suffix, or that llama.cpp reads as a scale of another.
_RENAMED = {
    "layer_scalar": "layer_scalar.weight",
    "router.scale": "router.proj.scale",
    "router.per_expert_scale": "experts.down_proj.scale",
}


class Family:
    """What the families share: a decoder with RoPE, grouped attention, RMS norms and a gated MLP."""

    name: ClassVar[str]
    """llama.cpp's."""
    rope_types: ClassVar[tuple[str, ...]] = ("default", "linear", "yarn")
    local_layers: ClassVar[str | None] = None
    """The type of the layers between those with full attention, which come at a fixed period."""
    shown_tokens: ClassVar[tuple[str, ...]] = ()
    """Special tokens that llama.cpp's chat parser looks for in the text, where it leaves out all others."""

    def __init__(self, model: Model) -> None:
        self.model, self.decoder = model, model.get_decoder()
        self.config: Any = model.config.get_text_config()
        if found := [setting for setting, applies in self.unsupported().items() if applies]:
            raise VocabXError(
                f"llama.cpp's {self.name} cannot follow this model's {', '.join(found)}, and would compute something "
                "else. Serve it with vLLM or transformers."
            )

    def unsupported(self) -> dict[str, object]:
        """Settings that llama.cpp would ignore or fail on, and whether this model has each."""
        rope, layers = self.rope(), getattr(self.config, "layer_types", None) or ()
        return {
            f"rope_type={rope['rope_type']!r}": rope["rope_type"] not in self.rope_types,
            **{name: rope.get(name) not in (None, 1) for name in _TUNED_ROPE},
            "activation": getattr(self.config, "hidden_act", None) != "silu",
            "layer_types": any(kind != self._layer_type(number) for number, kind in enumerate(layers)),
        }

    def add_settings(self, writer: Any) -> None:
        config, rope = self.config, self.rope()
        writer.add_vocab_size(config.vocab_size)
        writer.add_context_length(config.max_position_embeddings)
        writer.add_block_count(config.num_hidden_layers)
        writer.add_embedding_length(config.hidden_size)
        writer.add_head_count(config.num_attention_heads)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        self.add_layer_sizes(writer)
        writer.add_rope_freq_base(rope["rope_theta"])
        if rope["rope_type"] in ("linear", "yarn"):
            writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
            writer.add_rope_scaling_factor(rope["factor"])
        if rope["rope_type"] == "yarn":
            original = rope.get("original_max_position_embeddings") or config.max_position_embeddings
            writer.add_rope_scaling_orig_ctx_len(original)

    def add_layer_sizes(self, writer: Any) -> None:
        writer.add_feed_forward_length(self.mlp_size)
        writer.add_head_count_kv(self.config.num_key_value_heads)
        writer.add_key_length(self.head_dim)
        writer.add_value_length(self.head_dim)
        writer.add_rope_dimension_count(int(self.head_dim * (self.rope().get("partial_rotary_factor") or 1)))

    def tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        """The text model's weights by their GGUF names, in their GGUF shapes. A tied head is left out."""
        number = next(number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == self.name)
        names: Any = gguf.get_tensor_name_map(number, self.config.num_hidden_layers)
        for name, weight in self.decoder.state_dict().items():
            yield names.get_name(f"model.{self.renamed(name)}", try_suffixes=(".weight", ".bias", ".scale")), weight
        head = self.model.get_output_embeddings().weight
        if head is not self.model.get_input_embeddings().weight:
            yield "output.weight", head

    def renamed(self, name: str) -> str:
        """A weight's name as the `gguf` package looks it up. The experts' matrices are stored without a suffix."""
        return f"{name}.weight" if "experts." in name else name

    def converted(self, name: str, weight: torch.Tensor) -> torch.Tensor:
        """The values that llama.cpp's graph needs, for a weight in float32 under its GGUF name."""
        return weight

    @property
    def head_dim(self) -> int:
        return getattr(self.config, "head_dim", None) or self.config.hidden_size // self.config.num_attention_heads

    @property
    def mlp_size(self) -> int:
        return int(self.config.intermediate_size)

    @property
    def period(self) -> int:
        """Every so many layers, one has full attention."""
        return [*self.config.layer_types, "full_attention"].index("full_attention") + 1

    def rope(self, layer_type: str = "full_attention") -> dict[str, Any]:
        config = self.config
        if parameters := getattr(config, "rope_parameters", None):
            rope = parameters.get(layer_type, parameters)
        elif layer_type == "sliding_attention":  # transformers 4 has a field for each.
            rope = {"rope_theta": config.rope_local_base_freq}
        else:
            rope = {"rope_theta": config.rope_theta, **(config.rope_scaling or {})}
        return {"rope_type": rope.get("type", "default"), **rope}

    def _layer_type(self, number: int) -> str:
        return self.local_layers if self.local_layers and (number + 1) % self.period else "full_attention"


class Llama(Family):
    """And the models of its shape, such as SmolLM2."""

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
    """Most of its layers have linear attention."""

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


class _Gemma(Family):
    """The text models of Gemma 3 and Gemma 4, most of whose layers attend within a window."""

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
        for old, new in _RENAMED.items():
            if name.endswith(old):
                return name.removesuffix(old) + new
        return super().renamed(name)


# By the `model_type` of a config, or of its text model.
FAMILIES: dict[str, type[Family]] = {
    "llama": Llama,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_5": Qwen35,
    "qwen3_5_moe": Qwen35Moe,
    "gemma3": Gemma3,
    "gemma4": Gemma4,
}


def family_of(config: Mapping[str, Any]) -> type[Family]:
    """Of the model that a config.json describes."""
    model_type = str(config.get("model_type"))
    if model_type.removesuffix("_text") not in FAMILIES:
        raise VocabXError(
            f"The architecture {model_type!r} cannot be written as GGUF. Llama, Qwen2, Qwen3, Qwen3.5, Gemma 3 and "
            "Gemma 4 can; serve others with vLLM or transformers."
        )
    return FAMILIES[model_type.removesuffix("_text")]
