"""What the families share: a decoder with RoPE, grouped attention, RMS norms and a gated MLP."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, ClassVar

import gguf
import torch

from vocabx_hf.errors import VocabXError
from vocabx_hf.hints import Model

_TUNED_ROPE = ("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "partial_rotary_factor")


class Family:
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
