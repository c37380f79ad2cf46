"""One file for llama.cpp and Ollama, with a Modelfile beside it. docs/gguf.md explains what can differ there."""

import sys
from importlib.util import find_spec
from pathlib import Path

from vocabx_hf.corpus.rendering.render import Question
from vocabx_hf.errors import MissingExtraError, VocabXError
from vocabx_hf.exporters import ExportRequest
from vocabx_hf.exporters.gguf import modelfile
from vocabx_hf.exporters.gguf.splitting import Splitting, choose_splitting, made_up_prompts, read_prompts
from vocabx_hf.folders import has_weights
from vocabx_hf.folders.writing import atomic_file, lock_output
from vocabx_hf.hints import FastTokenizer
from vocabx_hf.progress import warn
from vocabx_hf.publish.verify import assert_valid, quantisation_of
from vocabx_hf.tokenizer.loading import load_tokenizer, reads_images, repo_config, stored_report
from vocabx_hf.tokenizer.manifest import ANY_SPLIT_KEY, MANIFEST_KEY, is_adapted, manifest_of

DTYPES = ("f16", "q8_0")
_RETRAIN = "Pass --data with your own prompts, or train again with the callback, which teaches llama.cpp's split too"


def export(request: ExportRequest) -> None:
    if not (find_spec("gguf") and find_spec("torch")):
        raise MissingExtraError("This format needs gguf and torch. Install the extra: pip install 'vocabx-hf[gguf]'")
    from vocabx_hf.exporters.gguf.families import family_of
    from vocabx_hf.exporters.gguf.writing import write_gguf
    from vocabx_hf.model.loading import load_model

    folder = request.folder
    output = request.output
    dtype = (request.dtype or DTYPES[0]).lower()
    if dtype not in DTYPES:
        raise VocabXError(f"--dtype {request.dtype} is not known. Choose from: {', '.join(DTYPES)}.")
    _check_paths(request)
    if quantisation := quantisation_of(folder):
        raise VocabXError(
            f"{folder} is quantised already ({quantisation}). Export the folder that it was made from, with "
            "--dtype q8_0, or run llama-quantize on the F16 file."
        )
    _check_needs_no_images(folder)
    config = repo_config(str(folder), "config.json")
    kind = family_of(config)
    tokenizer = load_tokenizer(folder)
    if MANIFEST_KEY in config or manifest_of(tokenizer):
        assert_valid(folder)

    prompts = read_prompts(request.data, tokenizer, **request.reading) if request.data else made_up_prompts(tokenizer)
    splitting = _splitting(tokenizer, prompts, request, bool(config.get(MANIFEST_KEY, {}).get(ANY_SPLIT_KEY)))

    model = load_model(str(folder), "auto")
    family = kind(model)
    text = modelfile.render(output.name, family.name, tokenizer, model.generation_config, splitting.adds_bos).encode()
    beside = output.with_name(modelfile.NAME)
    output.parent.mkdir(parents=True, exist_ok=True)
    with lock_output(output), atomic_file(beside) as text_draft, atomic_file(output) as draft:
        text_draft.write_bytes(text)
        write_gguf(draft, family, tokenizer, splitting, dtype)
        # Two files cannot change in one step. Without a Modelfile Ollama stops; with another model's it would not.
        if beside.exists() and beside.read_bytes() != text:
            beside.unlink()


def _check_needs_no_images(folder: Path) -> None:
    if not reads_images(str(folder)):
        return
    report = stored_report(str(folder))
    if report and report.tokens.get("image_tokens"):
        raise VocabXError(
            f"{folder} was trained to read images, and a GGUF file holds its text model alone. Serve it in vLLM."
        )
    warn("The file holds the text model alone, so it will not read images.")


def _check_paths(request: ExportRequest) -> None:
    folder, output = request.folder, request.output
    if not has_weights(folder) or request.base:
        raise VocabXError(
            f"A GGUF file is made from a folder with whole weights, and no --base. If {folder} holds an adapter, run "
            f"`vocabx export {folder} --format merged -o MERGED` first; if only a tokenizer, train a model with it."
        )
    is_the_models = output.exists() and output.parent.samefile(folder) and output.suffix != ".gguf"
    if output.is_dir() or output.name == modelfile.NAME or is_the_models:
        raise VocabXError(f"{output} is a folder, or one of the model's own files. Name a file such as model.gguf.")
    if request.overwrite:
        return
    if output.exists():
        raise VocabXError(f"{output} exists. Choose another name, or pass --overwrite.")
    beside = output.with_name(modelfile.NAME)
    if beside.exists() and not modelfile.is_unedited(beside.read_text(encoding="utf-8", errors="replace")):
        raise VocabXError(f"{beside} is not as vocabx wrote it. Export to another folder, or pass --overwrite.")


def _splitting(
    tokenizer: FastTokenizer, prompts: list[Question], request: ExportRequest, reads_any_split: bool
) -> Splitting:
    """The folder's own ids if llama.cpp can be made to give them, or else a split that the model was trained on."""
    has_data = bool(request.data)
    runtime = manifest_of(tokenizer).get("runtime")
    splitting = choose_splitting(tokenizer, prompts, has_data)
    strips = reads_any_split and not runtime and bool(splitting.n_different or not has_data)
    if strips:
        splitting = choose_splitting(tokenizer, prompts, has_data, stripped=True)

    which = f"prompts of {request.data}" if has_data else "made-up prompts"
    count = f"llama.cpp would split {splitting.n_different:,} of {splitting.n_prompts:,} {which} differently"
    count += " from how the model was trained to read them" if strips else ""
    if not splitting.n_different:
        print(
            f"The check passed: {count}.",
            file=sys.stderr,
        )
    elif not has_data and (strips or runtime or not is_adapted(tokenizer)):
        # The base model differs there too: llama.cpp does not normalise accents, for one.
        warn(f"{count}: {splitting.example}. They are awkward on purpose. Pass --data to check your own.")
    else:
        fault = f"{count}: {splitting.example}. Answers to those may get worse, with no error"
        advice = "Check the special tokens around that text" if strips or runtime else _RETRAIN
        if not request.allow_mismatch:
            raise VocabXError(f"{fault}. {advice}; or pass --allow-mismatch, and measure with `vocabx bench`.")
        warn(f"{fault}. {advice}.")
    return splitting
