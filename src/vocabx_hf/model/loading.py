"""Load a causal model by name."""

from typing import Any

from transformers import AutoModelForCausalLM

from vocabx_hf.errors import VocabXError, first_line


def load_model(name: str, dtype: str) -> Any:
    try:
        return AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    except (OSError, ValueError) as error:
        raise VocabXError(
            f"No model could be loaded from {name!r}: {first_line(error)}. Check the path or Hub id; for a gated "
            "model, run `hf auth login`. A folder with only a tokenizer is for `vocabx build`."
        ) from error
