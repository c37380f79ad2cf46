"""Short digests by which a report or a config names weights.

Values are rounded to bfloat16 first, so a digest outlives a save in that precision. It ignores the tensors' names and
order, which differ between versions of transformers.
"""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from vocabx_hf.hints import Model
from vocabx_hf.report import Report

_SAMPLED_VALUES = 1 << 14


def digest(tensors: Iterable[Any]) -> str:
    """Covers an even sample of each floating-point matrix. Training changes values all over one."""
    found = set()
    for tensor in tensors:
        if tensor.ndim > 1 and tensor.is_floating_point() and not tensor.is_meta:
            sample = tensor.detach().flatten()[:: tensor.numel() // _SAMPLED_VALUES | 1]
            found.add(hashlib.sha256(sample.bfloat16().float().cpu().numpy().tobytes()).digest())
    return hashlib.sha256(b"".join(sorted(found))).hexdigest()[:16]


def digest_of_folder(folder: Path) -> str:
    return digest(_stored_tensors(folder))


def name_weights(report: Report, folder: Path) -> None:
    """Record in the report that it describes the weights in `folder`."""
    if report.parameters:
        report.parameters["digest"] = digest_of_folder(folder)


def stored_digest(report: Report) -> str | None:
    return report.parameters.get("digest") if report.parameters else None


def describes_other_weights(report: Report, folder: Path) -> bool:
    return stored_digest(report) is not None and stored_digest(report) != digest_of_folder(folder)


def embedding_digests(model: Model, spans: Sequence[Sequence[int]]) -> dict[str, Any]:
    """A digest of the ids in `spans` for the input matrix and for the head, and one of all other weights."""
    modules = (model.get_input_embeddings(), model.get_output_embeddings())
    matrices = [module.weight for module in modules if module is not None]
    ids = [i for span in spans for i in range(*span)]
    return {
        "new": [digest([matrix.detach()[ids]]) for matrix in matrices],
        "others": digest(p for p in model.parameters() if not any(p is matrix for matrix in matrices)),
    }


def _stored_tensors(folder: Path) -> Iterator[Any]:
    from safetensors import safe_open

    for path in folder.glob("model*.safetensors"):
        with safe_open(path, "pt") as file:
            yield from map(file.get_tensor, file.keys())
