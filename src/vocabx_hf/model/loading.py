"""Load a causal model by name, and tell which commit of a Hub repo a model came from, which transformers does not."""

from __future__ import annotations

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from huggingface_hub import constants, try_to_load_from_cache
from huggingface_hub.file_download import repo_folder_name
from safetensors import safe_open
from transformers import BitsAndBytesConfig

from vocabx_hf.errors import MissingExtraError, VocabXError, first_line
from vocabx_hf.folders import WEIGHT_FILES, has_weights, model_files
from vocabx_hf.hints import Model
from vocabx_hf.model.hardware import best_device, has_fast_bfloat16, has_shards, is_packed, keep_packed_layout
from vocabx_hf.model.remap import unwrapped
from vocabx_hf.report.digests import digest
from vocabx_hf.tokenizer.loading import model_class, repo_config

_ATTRIBUTE = "vocabx_revision"


def load_model(name: str, dtype: Any, quantisation: dict[str, Any] | None = None, **keywords: Any) -> Any:
    """`quantisation` holds the settings of a `BitsAndBytesConfig`. A checkpoint that is quantised keeps its own."""
    if quantisation and not repo_config(name, "config.json").get("quantization_config"):
        if not find_spec("bitsandbytes"):
            raise MissingExtraError("Quantised weights need bitsandbytes: pip install 'vocabx-hf[qlora]'")
        keywords["quantization_config"] = BitsAndBytesConfig.from_dict(quantisation)
    try:
        return keep_packed_layout(model_class(name).from_pretrained(name, dtype=dtype, **keywords))
    except (OSError, ValueError) as error:
        raise VocabXError(
            f"No model could be loaded from {name!r}: {first_line(error)}. Check the path or Hub id; for a gated "
            "model, run `hf auth login`. A folder with only a tokenizer is for `vocabx build`."
        ) from error


def load_for_answering(name: str, device: Any = None) -> Any:
    device = str(device or best_device())
    return load_model(name, dtype_for_answering(name, device), device_map=device).eval()


def dtype_for_answering(name: str, device: str) -> str:
    """The model's stored precision, unless a CPU would run that slowly."""
    config = repo_config(name, "config.json")
    stored = config.get("dtype") or config.get("torch_dtype") or "auto"
    is_quick = device != "cpu" or (stored == "bfloat16" and has_fast_bfloat16())
    return stored if is_quick else "float32"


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
