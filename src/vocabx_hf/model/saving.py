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
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from vocabx_hf.errors import VocabXError, first_line
from vocabx_hf.folders.draft_layers import lacks_draft_layers, tensor_names, without_draft_layers
from vocabx_hf.hints import Model
from vocabx_hf.model.hardware import has_shards
from vocabx_hf.model.merging import Tensors, empty_twin, plain_tensors
from vocabx_hf.model.remap import unwrapped
from vocabx_hf.model.upstream import modules_kept_in_float32
from vocabx_hf.progress import warn
from vocabx_hf.tokenizer.loading import repo_config, repo_file
from vocabx_hf.tokenizer.manifest import MANIFEST_KEY

PART_BYTES = 32 << 20
SHARD_BYTES = 5 * 10**9
# The draft layers of these model types use the model's own embedding and head, so they hold no token ids.
_SHARE_THEIR_EMBEDDINGS = ("qwen3_5", "qwen3_next")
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
    exact = modules_kept_in_float32(twin)
    parts: list[Path] = []
    for part in _in_parts(tensors):
        for name, tensor in part.items():
            if tensor.is_floating_point() and not any(module in name for module in exact):
                part[name] = tensor.to(dtype)
        with redirect_stderr(io.StringIO()):  # Each part would get a progress bar.
            twin.save_pretrained(folder, state_dict=part, max_shard_size=1 << 60)
        parts.append((folder / "model.safetensors").rename(folder / f"{len(parts)}.part"))
    if drafts := _draft_layers_of_source(root):
        parts.append(folder / f"{len(parts)}.part")
        save_file({name: tensor.to(dtype) for name, tensor in drafts.items()}, parts[-1])
    _join_into_shards(parts, folder)
    _forget_missing_draft_layers(folder)


def _draft_layers_of_source(model: Model) -> dict[str, torch.Tensor]:
    """The draft layers in the files that the model was loaded from, if they fit it with any vocabulary."""
    source = model.name_or_path
    if not model.config.model_type.startswith(_SHARE_THEIR_EMBEDDINGS):
        return {}
    tensors: dict[str, torch.Tensor] = {}
    try:
        config = repo_config(source, "config.json")
        index = repo_config(source, "model.safetensors.index.json").get("weight_map", {})
        files = {file for name, file in index.items() if name.startswith("mtp.")} if index else {"model.safetensors"}
        for file in files:
            if not (path := repo_file(source, file)):
                return {}
            with safe_open(path, "pt") as stored:
                tensors |= {name: stored.get_tensor(name) for name in stored.keys() if name.startswith("mtp.")}  # noqa: SIM118
    except (VocabXError, OSError, SafetensorError) as error:  # The trained weights matter more.
        warn(f"The layers for multi-token prediction could not be read from {source}: {first_line(error)}.")
        return {}
    # An adapted folder's were checked as it was saved, and its vocabulary may be as small as a layer is wide.
    n_old_tokens = None if MANIFEST_KEY in config else (config.get("text_config") or config).get("vocab_size")
    is_quantised = any(tensor.element_size() == 1 or not tensor.is_floating_point() for tensor in tensors.values())
    holds_old_ids = any(n_old_tokens in tensor.shape[:1] for tensor in tensors.values())
    return {} if is_quantised or holds_old_ids else tensors


def _forget_missing_draft_layers(folder: Path) -> None:
    config = repo_config(str(folder), "config.json")
    if lacks_draft_layers(config, tensor_names(folder)):
        (folder / "config.json").write_text(json.dumps(without_draft_layers(config), indent=2) + "\n")
        warn(
            "The base's layers for multi-token prediction cannot be carried over, so the saved model has none. To "
            "draft, train a new drafter on this model."
        )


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
