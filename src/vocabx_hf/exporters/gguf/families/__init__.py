"""Each family's settings and weights, under the names and in the forms that llama.cpp reads."""

from collections.abc import Mapping
from typing import Any

from vocabx_hf.errors import VocabXError
from vocabx_hf.exporters.gguf.families.family import Family
from vocabx_hf.exporters.gguf.families.gemma import Gemma3, Gemma4
from vocabx_hf.exporters.gguf.families.llama import Llama
from vocabx_hf.exporters.gguf.families.qwen import Qwen2, Qwen3, Qwen35, Qwen35Moe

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
