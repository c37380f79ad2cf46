"""Find an adapter's base, and check that the two belong together."""

from vocabx_hf.errors import VocabXError
from vocabx_hf.exporters import ExportRequest
from vocabx_hf.folders.guards import check_not_base
from vocabx_hf.hints import Model
from vocabx_hf.model.remap import swap_metadata
from vocabx_hf.tokenizer.loading import repo_config


def named_base(folder: str) -> str:
    adapter_config = repo_config(folder, "adapter_config.json")
    if not adapter_config:
        raise VocabXError(f"{folder} holds no adapter. A folder with whole weights is ready to serve as it is.")
    return adapter_config.get("base_model_name_or_path") or ""


def base_of(request: ExportRequest) -> str:
    named = named_base(str(request.folder))
    base = request.base or named
    for source in (base, str(request.folder)):
        check_not_base(request.output, source)
    return base


def check_fits(folder: str, swapped: Model) -> None:
    theirs = repo_config(folder, "tokenizer_config.json").get("vocabx", {}).get("fingerprint")
    if theirs not in (None, swap_metadata(swapped.config)["fingerprint"]):
        raise VocabXError(
            f"{swapped.name_or_path} has another vocabulary than the adapter. Give --base the model that it began from."
        )
