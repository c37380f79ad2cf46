"""Save plain weights a few layers at a time, so that no second model is ever in memory."""

from __future__ import annotations

import io
import json
import re
import shutil
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from itertools import groupby
from pathlib import Path
from typing import Any

import torch

from vocabx_hf.hints import Model
from vocabx_hf.model.hardware import has_shards
from vocabx_hf.model.merging import Tensors, empty_twin, plain_tensors
from vocabx_hf.model.remap import unwrapped
from vocabx_hf.model.upstream import modules_kept_in_float32
from vocabx_hf.progress import warn

PART_BYTES = 32 << 20
SHARD_BYTES = 5 * 10**9
_LAYER = re.compile(r".*?\.\d+\.|.*\.|")


@contextmanager
def take_part_in_saving(model: Model) -> Iterator[Tensors]:
    """Yields `plain_tensors`. Gathering one needs every process, so each reads to the end, even after an error."""
    tensors = plain_tensors(model)
    try:
        yield tensors
    finally:
        if has_shards(model):
            deque(tensors, maxlen=0)


def save_weights(model: Model, tensors: Tensors, folder: Path, dtype: Any = None) -> None:
    """Write the weights and the configs into an empty folder, in `dtype` or else the model's own.

    transformers saves each part, since it knows how a family's tensors are named and fused on disk.
    """
    root, twin = unwrapped(model), empty_twin(model)
    dtype = dtype or root.dtype
    twin.to(dtype).config.get_text_config().use_cache = True  # Trainer turns it off, and a served model wants it.
    for config in filter(None, (twin.config, *(getattr(twin.config, name, None) for name in twin.config.sub_configs))):
        config.dtype = dtype
    _forget_missing_draft_layers(twin)
    exact = modules_kept_in_float32(twin)
    parts: list[Path] = []
    for part in _in_parts(tensors):
        for name, tensor in part.items():
            if tensor.is_floating_point() and not any(module in name for module in exact):
                part[name] = tensor.to(dtype)
        with redirect_stderr(io.StringIO()):  # Each part would get a progress bar.
            twin.save_pretrained(folder, state_dict=part, max_shard_size=1 << 60)
        parts.append((folder / "model.safetensors").rename(folder / f"{len(parts)}.part"))
    _join_into_shards(parts, folder)


def _forget_missing_draft_layers(model: Model) -> None:
    """transformers loads Qwen3.5 without its layers for multi-token prediction. Runtimes look for them if named."""
    config = model.config.get_text_config()
    has_them = any("mtp" in name.split(".") for name, _ in model.named_parameters())
    if getattr(config, "mtp_num_hidden_layers", 0) and not has_them:
        config.mtp_num_hidden_layers = 0
        warn("The base's layers for multi-token prediction were not loaded, so the saved model has none.")


def _in_parts(tensors: Tensors) -> Iterator[dict[str, torch.Tensor]]:
    """A layer stays together, since its tensors may be stored as one."""
    part: dict[str, torch.Tensor] = {}
    for _, layer in groupby(tensors, lambda item: _LAYER.findall(item[0])[0]):
        part.update(layer)
        if sum(tensor.nbytes for tensor in part.values()) >= PART_BYTES:
            yield part
            part = {}
    if part:
        yield part


def _join_into_shards(parts: list[Path], folder: Path) -> None:
    shards: list[list[Path]] = [[]]
    for part in parts:
        if shards[-1] and sum(path.stat().st_size for path in (*shards[-1], part)) > SHARD_BYTES:
            shards.append([])
        shards[-1].append(part)
    if len(shards) == 1:
        _join(parts, folder / "model.safetensors")
        return
    index: dict[str, Any] = {"metadata": {"total_size": sum(part.stat().st_size for part in parts)}, "weight_map": {}}
    for number, shard in enumerate(shards, 1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors"
        index["weight_map"] |= dict.fromkeys(_join(shard, folder / name), name)
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")


def _join(parts: list[Path], path: Path) -> list[str]:
    """Join safetensors files, and return the tensors' names. Each is a length, a JSON header, and the data."""
    header, starts, n_bytes = {}, [], 0
    for part in parts:
        with part.open("rb") as file:
            entries = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            starts.append(file.tell())
        entries.pop("__metadata__", None)
        for name, entry in entries.items():
            header[name] = {**entry, "data_offsets": [n_bytes + offset for offset in entry["data_offsets"]]}
        n_bytes += part.stat().st_size - starts[-1]
    encoded = json.dumps({"__metadata__": {"format": "pt"}, **header}).encode()
    encoded += b" " * (-len(encoded) % 8)
    with path.open("wb") as joined:
        joined.write(len(encoded).to_bytes(8, "little") + encoded)
        for part, start in zip(parts, starts, strict=True):
            with part.open("rb") as file:
                file.seek(start)
                shutil.copyfileobj(file, joined, 1 << 24)
            part.unlink()
    return list(header)
