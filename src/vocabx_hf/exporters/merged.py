"""An adapter or a LoRA checkpoint, merged into its base as a folder that stock loaders read."""

import gc
from pathlib import Path

from peft import PeftModel

from vocabx_hf.corpus.seen import SeenPrompts
from vocabx_hf.exporters import ExportRequest, base_of, check_fits, named_base
from vocabx_hf.folders import UNTRAINED_KEY
from vocabx_hf.folders.writing import staged_output
from vocabx_hf.hints import FastTokenizer, Model
from vocabx_hf.model.loading import load_model
from vocabx_hf.model.merging import check_mergeable
from vocabx_hf.model.remap import swap_metadata
from vocabx_hf.model.seal import accept_seal
from vocabx_hf.publish.verify import assert_valid
from vocabx_hf.tokenizer.adapted import replace_in_place
from vocabx_hf.tokenizer.loading import load_tokenizer, reading, stored_report
from vocabx_hf.tokenizer.manifest import ANY_SPLIT_KEY, extends
from vocabx_hf.tokenizer.vocabulary import Vocabulary
from vocabx_hf.training.saving.adapters import loading_of
from vocabx_hf.training.saving.export import export_model
from vocabx_hf.training.swap import install_vocabulary


def export(request: ExportRequest) -> None:
    base = base_of(request)
    folder = str(request.folder)
    # An adapter that was trained on quantised weights has learnt their rounding, so it is merged into those.
    recorded = loading_of(request.folder)
    revision = recorded.get("revision") if base == named_base(folder) else None
    with reading(base, revision), staged_output(request.output, request.overwrite) as draft:
        model = load_model(base, "auto", recorded.get("quantization_config"), revision=revision)
        _merge(model, load_tokenizer(base, revision=revision), folder, draft)
        del model
        gc.collect()
        assert_valid(draft)


def _has_grown(folder: str, earlier: FastTokenizer) -> bool:
    if not Path(folder, "tokenizer.json").exists():
        return False
    new = load_tokenizer(Path(folder, "tokenizer.json"))
    return len(new) > len(earlier) and extends(new.backend_tokenizer, earlier.backend_tokenizer)


def _merge(model: Model, tokenizer: FastTokenizer, folder: str, draft: Path) -> None:
    base = model.name_or_path
    swapped = swap_metadata(model.config)
    if swapped and not _has_grown(folder, tokenizer):
        check_fits(folder, base, swapped["fingerprint"])
        report = stored_report(folder) or stored_report(base)
        replace_in_place(tokenizer, tokenizer)
        accept_seal(model.get_input_embeddings(), swapped["fingerprint"])
    else:
        vocabulary = Vocabulary.load(folder, tokenizer)
        install_vocabulary(model, tokenizer, tokenizer, vocabulary.tokenizer)
        report = vocabulary.report
    swap_metadata(model.config).pop(UNTRAINED_KEY, None)
    if loading_of(Path(folder)).get(ANY_SPLIT_KEY):
        swap_metadata(model.config)[ANY_SPLIT_KEY] = True
    if report:
        report.forget_measurements()
    dtype = model.dtype
    adapted = PeftModel.from_pretrained(model, folder)
    check_mergeable(adapted)
    export_model(adapted, tokenizer, report, draft, SeenPrompts.load(folder) | SeenPrompts.load(base), dtype=dtype)
