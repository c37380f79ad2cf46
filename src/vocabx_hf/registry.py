"""The ways to learn a vocabulary, and to export a model. Each is named by its module, which is imported on use."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Method:
    module: str
    """Under `vocabulary.methods`."""
    function: str = "choose"
    """In that module. It takes a `MethodInput`, and returns a `Selection`."""
    values_tokens: bool = False
    """Whether it estimates what each token saves, which `vocab_size="auto"` needs."""
    plain_mean: bool = False
    """Whether a new embedding starts as the unweighted mean of its base tokens'."""


CONTROL = "none"
"""The `method` that keeps the base's vocabulary."""
METHODS = {
    "vocabx": Method("vocabx", values_tokens=True),
    "fvt": Method("baselines.from_scratch", "fvt", plain_mean=True),
    "mwt": Method("baselines.from_base", "mwt"),
    "inplace_bpe": Method("baselines.from_base", "inplace_bpe"),
    "superbpe": Method("baselines.from_scratch", "superbpe"),
    "boundless_bpe": Method("baselines.from_scratch", "boundless_bpe"),
    "pruned_bpe": Method("baselines.from_scratch", "pruned_bpe"),
}

EXPORT_FORMATS = {
    "gguf": "gguf",
    "lora": "lora",
    "merged": "merged",
}
"""Modules under `exporters`. Each defines `export(request: ExportRequest) -> None`."""
