"""What `verify` asks of a folder's weights. Each check yields the errors that it finds."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from vocabx_hf.hints import Model
from vocabx_hf.report.digests import embedding_digests
from vocabx_hf.tokenizer.loading import model_class
from vocabx_hf.tokenizer.manifest import AT_SWAP_KEY

# Trained models stay far below both: the first is float16's range, the second a multiple of the median length.
_MAX_WEIGHT = 65_504
_MAX_RELATIVE_LENGTH = 100


def weight_errors(folder: Path, metadata: Mapping[str, Any]) -> Iterator[str]:
    """`metadata` is what the swap wrote into config.json."""
    model, found = model_class(str(folder)).from_pretrained(
        folder, dtype="auto", trust_remote_code=False, output_loading_info=True
    )
    for name in sorted(found["missing_keys"]):
        yield f"the weights lack {name}"
    yield from _diverged(model)
    if at_swap := metadata.get(AT_SWAP_KEY):
        yield from _left_behind(model, at_swap)


def _diverged(model: Model) -> Iterator[str]:
    advice = "Training diverged: go back to an earlier checkpoint, or lower the learning rate"
    for name, weights in model.named_parameters():
        if weights.is_floating_point() and weights.element_size() > 1 and weights.numel():
            lowest, highest = map(float, weights.detach().aminmax())
            if not -_MAX_WEIGHT <= lowest <= highest <= _MAX_WEIGHT:
                yield f"{name} has blown up or is not finite (from {lowest:.3g} to {highest:.3g}). {advice}"
    for module in filter(None, (model.get_input_embeddings(), model.get_output_embeddings())):
        if module.weight.is_floating_point():
            lengths = module.weight.detach().norm(dim=1)
            if (ratio := float(lengths.max() / lengths[lengths > 0].median())) > _MAX_RELATIVE_LENGTH:
                yield f"an embedding has blown up to {ratio:,.0f} times the median's length. {advice}"
                return


def _left_behind(model: Model, at_swap: Mapping[str, Any]) -> Iterator[str]:
    now = embedding_digests(model, at_swap["spans"])
    if now["others"] != at_swap["others"] and any(map(str.__eq__, now["new"], at_swap["new"])):
        yield (
            "the new tokens' embeddings never trained, though other weights did. Train with VocabXCallback, or make "
            "the embedding and the head trainable"
        )
