"""What `verify` and the card ask of a folder's weights. Each check yields the errors that it finds."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from vocabx_hf.hints import Model
from vocabx_hf.report.digests import embedding_digests
from vocabx_hf.tokenizer.loading import model_class, repo_config
from vocabx_hf.tokenizer.manifest import AT_SWAP_KEY

# Trained models stay far below both: the first is float16's range, the second a multiple of the median length.
_MAX_WEIGHT = 65_504
_MAX_RELATIVE_LENGTH = 100


def quantisation_of(folder: Path) -> str | None:
    """How the weights are quantised, such as "compressed-tensors, 4 bits"; None if they are not."""
    config = repo_config(str(folder), "config.json")
    settings = config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config")
    if not settings:
        return None
    schemes = [group.get("weights") or {} for group in (settings.get("config_groups") or {}).values()]
    widths = {scheme.get("num_bits") for scheme in schemes}
    widths.add(settings.get("bits"))  # GPTQ and AWQ.
    widths |= {bits for bits in (4, 8) if settings.get(f"load_in_{bits}bit")}  # bitsandbytes.
    method = settings.get("quant_method", "an unnamed method")
    bits = " and ".join(map(str, sorted(filter(None, widths))))
    return f"{method}, {bits} bits" if bits else method


def weight_errors(folder: Path, metadata: Mapping[str, Any]) -> Iterator[str]:
    """`metadata` is what the swap wrote into config.json."""
    model, found = model_class(str(folder)).from_pretrained(
        folder, dtype="auto", trust_remote_code=False, output_loading_info=True
    )
    for name in sorted(found["missing_keys"]):
        yield f"the weights lack {name}"
    yield from _diverged(model)
    at_swap = metadata.get(AT_SWAP_KEY)
    if at_swap and all(map(_is_plain, _embedding_matrices(model))):  # Quantised rows have no digest to compare.
        yield from _left_behind(model, at_swap)


def _diverged(model: Model) -> Iterator[str]:
    advice = "Training diverged: go back to an earlier checkpoint, or lower the learning rate"
    for name, weights in model.named_parameters():
        if _is_plain(weights) and weights.numel():
            lowest, highest = map(float, weights.detach().aminmax())
            if not -_MAX_WEIGHT <= lowest <= highest <= _MAX_WEIGHT:
                yield f"{name} has blown up or is not finite (from {lowest:.3g} to {highest:.3g}). {advice}"
    for matrix in filter(_is_plain, _embedding_matrices(model)):
        lengths = matrix.detach().norm(dim=1)
        if (ratio := float(lengths.max() / lengths[lengths > 0].median())) > _MAX_RELATIVE_LENGTH:
            yield f"an embedding has blown up to {ratio:,.0f} times the median's length. {advice}"
            return


def _embedding_matrices(model: Model) -> list[Any]:
    """The input matrix and the head's. One that is packed has no `weight`, and is None here."""
    modules = (model.get_input_embeddings(), model.get_output_embeddings())
    return [getattr(module, "weight", None) for module in modules if module is not None]


def _is_plain(weights: Any) -> bool:
    return weights is not None and weights.is_floating_point() and weights.element_size() > 1


def _left_behind(model: Model, at_swap: Mapping[str, Any]) -> Iterator[str]:
    now = embedding_digests(model, at_swap["spans"])
    if now["others"] != at_swap["others"] and any(map(str.__eq__, now["new"], at_swap["new"])):
        yield (
            "the new tokens' embeddings never trained, though other weights did. Train with VocabXCallback, or make "
            "the embedding and the head trainable"
        )
