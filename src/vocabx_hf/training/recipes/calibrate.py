"""`vocabx calibrate`: calibrate the head of a model that another tool trained, in its folder."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from vocabx_hf.corpus.examples.example import Example
from vocabx_hf.corpus.rendering.render import Renderer
from vocabx_hf.corpus.seen import SeenPrompts
from vocabx_hf.errors import VocabXError
from vocabx_hf.folders import PRICES_FILE, UNTRAINED_KEY, WEIGHT_FILES, has_weights
from vocabx_hf.folders.guards import claimed
from vocabx_hf.folders.writing import replacing
from vocabx_hf.model.hardware import best_device
from vocabx_hf.model.loading import load_model
from vocabx_hf.model.merging import plain_tensors
from vocabx_hf.model.remap import swap_metadata
from vocabx_hf.model.saving import save_weights
from vocabx_hf.publish.rendering import write_report
from vocabx_hf.report.digests import embedding_digests, name_weights
from vocabx_hf.tokenizer.checks import as_built
from vocabx_hf.tokenizer.loading import load_processor, load_tokenizer, stored_report, tokenizer_of
from vocabx_hf.tokenizer.manifest import AT_SWAP_KEY, manifest_of
from vocabx_hf.training.embeddings.head_calibration import calibrate_head


def calibrate_folder(folder: Path, examples: Sequence[Example]) -> bool:
    """Returns whether any weight changed."""
    name = str(folder)
    if not has_weights(folder):
        raise VocabXError(f"{folder} holds no whole weights. Merge an adapter first: `vocabx export --format merged`.")
    processor = load_processor(name) if any(example.pictures for example in examples) else load_tokenizer(name)
    tokenizer = tokenizer_of(processor)
    if not manifest_of(tokenizer) or any(as_built(manifest_of(tokenizer), tokenizer.backend_tokenizer)):
        raise VocabXError(f"{folder} holds no sound vocabx tokenizer. If it was adapted, run `vocabx repair` first.")

    with claimed(folder):
        model = load_model(name, "auto", device_map=best_device())
        metadata, dtype = swap_metadata(model.config), model.dtype
        at_swap = metadata.get(AT_SWAP_KEY)
        if at_swap and embedding_digests(model, at_swap["spans"])["new"] == at_swap["new"]:
            raise VocabXError(f"The new tokens' embeddings in {folder} have not been trained. Fine-tune it first.")
        head = model.get_output_embeddings().weight
        before = head.detach().to("cpu", copy=True)
        calibrate_head(model.float() if best_device() == "cpu" else model, processor, examples)
        if head.detach().to("cpu", dtype).equal(before):
            return False

        metadata.pop(UNTRAINED_KEY, None)
        with replacing(folder, (*WEIGHT_FILES, PRICES_FILE)) as draft:
            save_weights(model, plain_tensors(model), draft, dtype)
            (SeenPrompts.load(name) | SeenPrompts.of(examples, Renderer(tokenizer))).save(draft)
            report = stored_report(name)
            if report:
                report.forget_measurements()
                name_weights(report, draft)
                write_report(report, draft)
    return True
