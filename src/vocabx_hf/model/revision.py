"""Which commit of a Hub repo a model was loaded from. transformers does not record it."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from huggingface_hub import constants, try_to_load_from_cache
from huggingface_hub.file_download import repo_folder_name
from safetensors import safe_open

from vocabx_hf.folders import WEIGHT_FILES, has_weights, model_files
from vocabx_hf.hints import Model
from vocabx_hf.model.hardware import has_shards, is_packed
from vocabx_hf.model.remap import unwrapped
from vocabx_hf.report.digests import digest

_ATTRIBUTE = "vocabx_revision"


def note_revision(model: Model, revision: str | None) -> None:
    """Call this on a model that has just been loaded at `revision`, which may be a branch that later moves."""
    name = model.name_or_path
    cached = None if Path(name).exists() else try_to_load_from_cache(name, "config.json", revision=revision)
    setattr(model, _ATTRIBUTE, Path(cached).parent.name if isinstance(cached, str) else revision)


def revision_of(model: Model) -> str | None:
    """None for a local folder. The first call must come before the model's weights change."""
    root = unwrapped(model)
    if not hasattr(root, _ATTRIBUTE):
        setattr(root, _ATTRIBUTE, _matching_snapshot(root))
    return getattr(root, _ATTRIBUTE)


def _matching_snapshot(model: Model) -> str | None:
    """A model that the script loaded itself came from the cached snapshot that holds its weights."""
    name = model.name_or_path
    if not name or Path(name).exists():
        return None
    repo = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=name, repo_type="model"))
    snapshots = sorted(filter(has_weights, repo.glob("snapshots/*")), key=lambda path: -path.stat().st_mtime)
    if len(snapshots) > 1 and not has_shards(model):
        ours = {_digest(weights) for weights in model.parameters() if not is_packed(weights)}
        snapshots.sort(key=lambda snapshot: -len(ours & _stored_digests(snapshot)))
    return snapshots[0].name if snapshots else None


def _stored_digests(snapshot: Path) -> set[str]:
    digests = set()
    for path in model_files(snapshot, WEIGHT_FILES[:2]):
        with safe_open(path, "pt") as file:
            digests |= {_digest(file.get_tensor(name)) for name in file.keys()}  # noqa: SIM118
    return digests


def _digest(tensor: Any) -> str:
    """Vectors count too: in a quantised model they are nearly all that is left to compare."""
    return digest([tensor.reshape(1, -1)])
