"""Give a model that another tool saved its tokenizer files and its report back."""

import json
import shutil
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from vocabx_hf.errors import VocabXError
from vocabx_hf.folders import PRICES_FILE, SEEN_FILE, STALE_FILES, UNTRAINED_KEY, has_adapter, has_weights
from vocabx_hf.folders.draft_layers import lacks_draft_layers, tensor_names, without_draft_layers
from vocabx_hf.folders.writing import atomic_folder, lock_output
from vocabx_hf.hints import FastTokenizer
from vocabx_hf.progress import warn
from vocabx_hf.publish.licences import copy_licences
from vocabx_hf.publish.rendering import write_report
from vocabx_hf.publish.verify import assert_valid
from vocabx_hf.report import Report
from vocabx_hf.report.digests import describes_other_weights, name_weights, stored_digest
from vocabx_hf.tokenizer import checks
from vocabx_hf.tokenizer.adapted import replace_in_place
from vocabx_hf.tokenizer.loading import load_tokenizer, repo_config, repo_file, stored_report
from vocabx_hf.tokenizer.manifest import MANIFEST_KEY, manifest_of


def repair_folder(folder: Path, source: str) -> None:
    """`source` is the adapted folder or repo that the model began as. No weights are touched."""
    if not (has_weights(folder) or has_adapter(folder)):
        raise VocabXError(f"{folder} holds no safetensors weights. Name the folder that the other tool saved.")
    tokenizer = load_tokenizer(source, trust_remote_code=False)
    report = stored_report(source)
    manifest = manifest_of(tokenizer)
    if not (manifest and report) or any(checks.as_built(manifest, tokenizer.backend_tokenizer)):
        raise VocabXError(f"{source} holds no sound vocabx tokenizer and report. Give --from the adapted folder.")
    config = repo_config(str(folder), "config.json")
    _check_belongs(folder, source, config, tokenizer)
    _keep_settings(folder, tokenizer)

    replace_in_place(tokenizer, tokenizer)
    is_retrained = not (config and stored_digest(report)) or describes_other_weights(report, folder)
    outdated: tuple[str, ...] = (*STALE_FILES, "special_tokens_map.json")
    if is_retrained:
        report.forget_measurements()
        outdated = (*outdated, PRICES_FILE)

    with lock_output(folder), atomic_folder(folder, outdated) as draft:
        if config:
            metadata = config.setdefault(MANIFEST_KEY, repo_config(source, "config.json").get(MANIFEST_KEY, {}))
            if is_retrained:
                metadata.pop(UNTRAINED_KEY, None)
            if lacks_draft_layers(config, tensor_names(folder)):
                config = without_draft_layers(config)
            name_weights(report, folder)
            (draft / "config.json").write_text(json.dumps(config, indent=2) + "\n")
        tokenizer.save_pretrained(draft)
        copy_licences(source, draft, folder)
        for name in ("generation_config.json", "preprocessor_config.json", "processor_config.json", SEEN_FILE):
            original = repo_file(source, name)
            if config and original and not (folder / name).exists():
                shutil.copyfile(original, draft / name)
        write_report(report, draft, like=draft if config else folder)
    assert_valid(folder)


def current_report(name: str) -> Report | None:
    """The report that a new measurement of a folder may go into. If there is none, this says why."""
    folder = Path(name)
    report = stored_report(name) if folder.is_dir() else None
    if report and not (has_weights(folder) and find_spec("torch") and describes_other_weights(report, folder)):
        return report
    if folder.is_dir():
        fault = "a report of other weights" if report else "no report"
        warn(f"{folder} holds {fault}, so the result is not stored there. `vocabx repair` mends that.")
    return None


def _check_belongs(folder: Path, source: str, config: dict[str, Any], tokenizer: FastTokenizer) -> None:
    """The config's fingerprint decides. If the other tool dropped it, the tokens that it saved must be the same."""
    if fingerprint := config.get(MANIFEST_KEY, {}).get("fingerprint"):
        belongs = fingerprint == manifest_of(tokenizer)["fingerprint"]
    else:
        file = folder / "tokenizer.json"
        is_as_large = (config.get("text_config") or config).get("vocab_size", len(tokenizer)) == len(tokenizer)
        belongs = is_as_large and file.is_file() and load_tokenizer(file).get_vocab() == tokenizer.get_vocab()
    if not belongs:
        raise VocabXError(
            f"Nothing shows that the model in {folder} has the vocabulary of {source}, so nothing was changed. "
            "Give --from the adapted folder that it was trained from."
        )


def _keep_settings(folder: Path, tokenizer: FastTokenizer) -> None:
    """Training may have changed the template and the named tokens, unless the base's tokenizer was saved there."""
    saved = repo_config(str(folder), "tokenizer_config.json")
    if saved.get(MANIFEST_KEY, {}).get("fingerprint") != manifest_of(tokenizer)["fingerprint"]:
        return
    template = folder / "chat_template.jinja"
    text = template.read_text(encoding="utf-8") if template.is_file() else saved.get("chat_template")
    if text and isinstance(text, str):
        tokenizer.chat_template = text
    for name in ("eos_token", "pad_token"):
        if isinstance(saved.get(name), str) and saved[name] in tokenizer.get_vocab():
            setattr(tokenizer, name, saved[name])
