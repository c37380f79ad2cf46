"""A transformers model's settings and weights, under the names and in the forms that llama.cpp reads."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import gguf
import torch

from vocabx_hf.errors import VocabXError
from vocabx_hf.hints import Model

_ARCHITECTURES = {"llama": "llama", "qwen2": "qwen2", "qwen3": "qwen3", "gemma3_text": "gemma3", "gemma3": "gemma3"}
_N_LAYERS_OF_GEMMA_27B = 62


def architecture_of(config: Mapping[str, Any]) -> str:
    """llama.cpp's name for the model that a config.json describes."""
    if (model_type := config.get("model_type")) not in _ARCHITECTURES:
        raise VocabXError(
            f"The architecture {model_type!r} cannot be written as GGUF. Llama, Qwen2, Qwen3 and Gemma 3 can; "
            "serve others with vLLM or transformers."
        )
    return _ARCHITECTURES[model_type]


def add_settings(writer: Any, architecture: str, config: Any) -> None:
    _check_supported(architecture, config)
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    for add in (writer.add_key_length, writer.add_value_length, writer.add_rope_dimension_count):
        add(_head_dim(config))
    rope = _rope(config)
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_orig_ctx_len(
            rope.get("original_max_position_embeddings") or config.max_position_embeddings
        )
    if architecture == "gemma3":
        writer.add_sliding_window(config.sliding_window)
        writer.add_sliding_window_pattern(_sliding_period(config))
        writer.add_rope_freq_base_swa(_rope(config, "sliding_attention")["rope_theta"])
        if config.final_logit_softcapping:
            writer.add_final_logit_softcapping(config.final_logit_softcapping)


def tensors(architecture: str, model: Model) -> Iterator[tuple[str, torch.Tensor]]:
    """The text model's weights by their GGUF names, unchanged. A tied head is left out."""
    config, decoder = model.config.get_text_config(), model.get_decoder()
    number = next(number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names: Any = gguf.get_tensor_name_map(number, config.num_hidden_layers)
    for name, weight in decoder.named_parameters():
        yield names.get_name(f"model.{name}", try_suffixes=(".weight", ".bias")), weight
    if (head := model.get_output_embeddings().weight) is not model.get_input_embeddings().weight:
        yield "output.weight", head
    if (rope := _rope(config))["rope_type"] == "llama3":  # llama.cpp divides each frequency by a stored factor.
        plain = rope["rope_theta"] ** -(torch.arange(0, _head_dim(config), 2) / _head_dim(config))
        yield "rope_freqs.weight", plain / decoder.rotary_emb.inv_freq


def converted(architecture: str, config: Any, name: str, weight: torch.Tensor) -> torch.Tensor:
    """A weight as llama.cpp's graph needs it, in float32."""
    weight = weight.detach().float()
    if architecture == "llama" and name.split(".")[-2] in ("attn_q", "attn_k"):
        # Its RoPE turns neighbouring dimensions together, where transformers pairs the two halves of a head.
        return weight.reshape(-1, 2, _head_dim(config) // 2, *weight.shape[1:]).transpose(1, 2).reshape(weight.shape)
    if architecture == "gemma3" and name.endswith("norm.weight"):
        weight = weight + 1
        if name.endswith("attn_q_norm.weight"):  # It has no setting for the attention's scale, and goes by the size.
            is_27b = config.num_hidden_layers == _N_LAYERS_OF_GEMMA_27B
            assumed = config.hidden_size // config.num_attention_heads if is_27b else _head_dim(config)
            weight = weight * (assumed / config.query_pre_attn_scalar) ** 0.5
    return weight


def _check_supported(architecture: str, config: Any) -> None:
    """Settings that llama.cpp would ignore, or fail on."""
    rope, is_gemma = _rope(config), architecture == "gemma3"
    rope_types = ("default", "linear", "yarn", *["llama3"] * (architecture == "llama"))
    tuned = ("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "partial_rotary_factor")
    layers = getattr(config, "layer_types", None) or ()
    unsupported = {
        f"rope_type={rope['rope_type']!r}": rope["rope_type"] not in rope_types,
        **{name: rope.get(name) not in (None, 1) for name in tuned},
        "scaled RoPE in sliding layers": is_gemma and _rope(config, "sliding_attention")["rope_type"] != "default",
        "activation": config.hidden_activation != "gelu_pytorch_tanh" if is_gemma else config.hidden_act != "silu",
        "attention_bias": architecture in ("qwen3", "gemma3") and config.attention_bias,
        "attn_logit_softcapping": is_gemma and config.attn_logit_softcapping,
        "use_bidirectional_attention": getattr(config, "use_bidirectional_attention", False),
        "head_dim": architecture == "qwen2" and _head_dim(config) * config.num_attention_heads != config.hidden_size,
        "lack of a full_attention layer": is_gemma and "full_attention" not in layers,
        "layer_types": any(
            (kind == "sliding_attention") != (is_gemma and (i + 1) % _sliding_period(config) != 0)
            for i, kind in enumerate(layers)
        ),
    }
    if found := [name for name, applies in unsupported.items() if applies]:
        raise VocabXError(
            f"llama.cpp's {architecture} cannot follow this model's {', '.join(found)}, and would compute something "
            "else. Serve it with vLLM or transformers."
        )


def _head_dim(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _sliding_period(config: Any) -> int:
    return [*config.layer_types, "full_attention"].index("full_attention") + 1


def _rope(config: Any, layer_type: str = "full_attention") -> dict[str, Any]:
    if parameters := getattr(config, "rope_parameters", None):
        rope = parameters.get(layer_type, parameters)
    elif layer_type == "sliding_attention":  # transformers 4 has a field for each.
        rope = {"rope_theta": config.rope_local_base_freq}
    else:
        rope = {"rope_theta": config.rope_theta, **(config.rope_scaling or {})}
    return {"rope_type": rope.get("type", "default"), **rope}
