"""Reload a folder through the stock loaders and hold it to the seven invariants of docs/format.md."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from tokenizers import Tokenizer

from vocabx_hf.errors import VocabXError, first_line
from vocabx_hf.folders import DECOY_FILE, PAGE_FILE, REPORT_FILE, has_weights
from vocabx_hf.folders.draft_layers import lacks_draft_layers, tensor_names
from vocabx_hf.hints import FastTokenizer, Model
from vocabx_hf.progress import warn
from vocabx_hf.report import FORMAT_VERSION, Report
from vocabx_hf.report.digests import describes_other_weights, embedding_digests
from vocabx_hf.tokenizer import checks
from vocabx_hf.tokenizer.adapted import has_decoy
from vocabx_hf.tokenizer.loading import config_ids, load_tokenizer, model_class, repo_config
from vocabx_hf.tokenizer.manifest import AT_SWAP_KEY, MANIFEST_KEY, is_adapted, manifest_of

_REPAIR = "Run `vocabx repair`"
# The range of float16. Trained weights stay far below it.
_MAX_WEIGHT = 65_504
# And a trained embedding stays far below this multiple of the median length.
_MAX_RELATIVE_LENGTH = 100


@dataclass(frozen=True)
class Outcome:
    number: int
    invariant: str
    applies: bool
    faults: list[str]
    warnings: list[str] = field(default_factory=list)
    """What the folder has lost, though it still loads and answers rightly."""


def verify_folder(folder: Path) -> list[Outcome]:
    """Raises if the folder is none of ours or its tokenizer does not load."""
    manifest = repo_config(str(folder), "tokenizer_config.json").get(MANIFEST_KEY) if folder.is_dir() else None
    if not manifest or not (folder / "tokenizer.json").is_file():
        raise VocabXError(
            f"{folder} holds no vocabx tokenizer. Name a folder that vocabx wrote; if this is one, another "
            "tokenizer was saved over it, or a file is missing, which `vocabx repair` mends."
        )
    if manifest.get("format_version", 0) > FORMAT_VERSION:
        raise VocabXError(f"{folder} was written by a newer release. Upgrade vocabx-hf.")
    tokenizer = load_tokenizer(folder, trust_remote_code=False)
    from_file = load_tokenizer(folder / "tokenizer.json").backend_tokenizer
    # A control keeps its base's tokenizer, which may lack some bytes.
    has_every_byte = manifest.get("method") != "none"
    has_protections = manifest.get("decisions") or manifest.get("copies")
    invariants: list[tuple[str, Any, Callable[[Any], Iterator[str]]]] = [
        ("Decoding undoes encoding", has_every_byte, checks.round_trip),
        ("Untouched text gets the base's tokens", manifest.get("base_tokens"), checks.base_tokens),
        ("A prompt's ids are a prefix of its chat's", manifest.get("prefixes"), checks.prompt_prefix),
        ("Protected values keep their edges", has_protections, checks.protected_values),
        ("AutoTokenizer gives the ids of tokenizer.json", True, partial(checks.same_as_file, from_file=from_file)),
        ("Every embedding and every id names its token", True, partial(_embeddings_and_ids, folder=folder)),
        ("The files are as they were built", True, partial(_as_built, folder=folder, from_file=from_file)),
    ]
    outcomes = [
        Outcome(number, name, bool(applies), _errors(check, tokenizer) if applies else [])
        for number, (name, applies, check) in enumerate(invariants, 1)
    ]
    for loss in _lost_in_a_resave(tokenizer, folder):
        outcomes[-1].warnings.append(f"{loss}. Run `vocabx repair {folder} --from ADAPTED`.")
        warn(outcomes[-1].warnings[-1])
    return outcomes


def assert_valid(folder: Path) -> None:
    for outcome in verify_folder(folder):
        if outcome.faults:
            raise VocabXError(
                f"The folder fails invariant {outcome.number} ({outcome.invariant}): {outcome.faults[0]}. "
                "`vocabx verify` lists every error."
            )


def _errors(check: Callable[[Any], Iterator[str]], tokenizer: FastTokenizer) -> list[str]:
    try:
        return list(islice(check(tokenizer), 3))
    except Exception as error:  # Damaged files make the loaders raise anything at all.
        return [f"the check could not finish: {first_line(error)}"]


def _as_built(tokenizer: FastTokenizer, folder: Path, from_file: Tokenizer) -> Iterator[str]:
    yield from checks.as_built(manifest_of(tokenizer), from_file)
    yield from _missing_files(tokenizer, folder)
    if not (folder / REPORT_FILE).exists():
        return
    report = Report.load(folder / REPORT_FILE)
    makes_claims = report.quality or report.evaluation or report.serving or (folder / PAGE_FILE).exists()
    if report.fingerprint != manifest_of(tokenizer)["fingerprint"]:
        yield f"{REPORT_FILE} describes another vocabulary. {_REPAIR}"
    elif makes_claims and has_weights(folder) and find_spec("torch") and describes_other_weights(report, folder):
        yield f"{REPORT_FILE} describes other weights than these. {_REPAIR}"


def _missing_files(tokenizer: FastTokenizer, folder: Path) -> Iterator[str]:
    auto_map = repo_config(str(folder), "tokenizer_config.json").get("auto_map") or {}
    for reference in set(filter(None, auto_map.get("AutoTokenizer", ()))):
        name = f"{reference.partition('.')[0]}.py"
        if not (folder / name).is_file():
            yield f"tokenizer_config.json names {name}, which is missing, so trust_remote_code=True fails. {_REPAIR}"
    if manifest_of(tokenizer)["prefixes"] and not tokenizer.chat_template:
        yield f"the chat template is missing. {_REPAIR}"


def _lost_in_a_resave(tokenizer: FastTokenizer, folder: Path) -> Iterator[str]:
    """These are no faults, since folders that earlier releases wrote lack some of the same things."""
    if is_adapted(tokenizer) and not has_decoy(folder):
        yield f"Our {DECOY_FILE} is gone, so llama.cpp's and Ollama's converters would give wrong ids with no error"
    if repo_config(str(folder), "tokenizer_config.json").get("tokenizer_class") == "TokenizersBackend":
        yield "tokenizer_config.json names a class that transformers 4 cannot load"
    if not has_weights(folder):
        return
    if not (folder / REPORT_FILE).exists():
        yield f"{REPORT_FILE} is missing, and with it what the card is made from"
    with suppress(OSError, SafetensorError):  # Invariant 6 reports damaged weights.
        if lacks_draft_layers(repo_config(str(folder), "config.json"), tensor_names(folder)):
            yield "config.json names layers for multi-token prediction that the weights lack"


def _embeddings_and_ids(tokenizer: FastTokenizer, folder: Path) -> Iterator[str]:
    manifest = manifest_of(tokenizer)
    if sorted(tokenizer.get_vocab().values()) != list(range(len(tokenizer))):
        yield "the tokenizer's ids have gaps"
    added = tokenizer.backend_tokenizer.encode("")  # By the post-processor.
    for token, i in zip(added.tokens, added.ids, strict=True):
        if tokenizer.convert_ids_to_tokens(i) != token:
            yield f"the tokenizer adds {token} under the id {i}, which is another token's"
    config = repo_config(str(folder), "config.json")
    if not config and not has_weights(folder):
        return
    record = config.get(MANIFEST_KEY) or {}
    if record.get("fingerprint") != manifest["fingerprint"]:
        yield "config.json is missing, or belongs to a model with another vocabulary"
        return
    if has_weights(folder) and (folder / "adapter_config.json").exists():
        yield "an adapter lies beside the merged weights, and loaders would apply it a second time"
    configs = {"config": config, "generation_config": repo_config(str(folder), "generation_config.json")}
    # Trainers bring these ids in line with the tokenizer's own.
    own = {
        "bos_token_id": [tokenizer.bos_token],
        "pad_token_id": [tokenizer.pad_token, tokenizer.eos_token],
        "eos_token_id": [tokenizer.eos_token, manifest["end_of_turn"]],
    }
    for name, ids in config_ids(configs):
        key = name.split(".")[-1]
        allowed = [*filter(None, own.get(key, ()))]
        for path, tokens in record["tokens"].items():
            if path.split(".")[-1] == key:
                allowed += tokens
        for i in ids:
            if (token := tokenizer.backend_tokenizer.id_to_token(i)) not in allowed and (token or key in own):
                yield f"{name} is {i}, which names {token!r} and not one of {sorted(set(filter(None, allowed)))}"
    vocab_size = (config.get("text_config") or config).get("vocab_size")
    if manifest["method"] != "none" and vocab_size != len(tokenizer):
        yield f"the model has {vocab_size} embeddings for {len(tokenizer)} tokens"
    if not has_weights(folder):
        yield "config.json has no weights beside it"
    elif find_spec("torch"):
        yield from _weight_errors(folder, record)


def quantisation_of(folder: Path) -> str | None:
    """How the weights are quantised, such as "compressed-tensors, 4 bits"; None if they are not."""
    config = repo_config(str(folder), "config.json")
    settings = config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config")
    if not settings:
        return None
    schemes = [group.get("weights") or {} for group in (settings.get("config_groups") or {}).values()]
    widths = {scheme.get("num_bits") for scheme in schemes}
    widths.add(settings.get("bits"))  # GPTQ and AWQ.
    widths |= {bits for bits in (4, 8) if settings.get(f"load_in_{bits}bit")}  # bitsandbytes.
    method = settings.get("quant_method", "an unnamed method")
    bits = " and ".join(map(str, sorted(filter(None, widths))))
    return f"{method}, {bits} bits" if bits else method


def _weight_errors(folder: Path, metadata: Mapping[str, Any]) -> Iterator[str]:
    """`metadata` is what the swap wrote into config.json."""
    model, found = model_class(str(folder)).from_pretrained(
        folder, dtype="auto", trust_remote_code=False, output_loading_info=True
    )
    for name in sorted(found["missing_keys"]):
        yield f"the weights lack {name}"
    yield from _diverged(model)
    at_swap = metadata.get(AT_SWAP_KEY)
    if not (at_swap and all(map(_is_plain, _embedding_matrices(model)))):  # Quantised rows have no digest to compare.
        return
    now = embedding_digests(model, at_swap["spans"])
    if now["others"] != at_swap["others"] and any(map(str.__eq__, now["new"], at_swap["new"])):
        yield (
            "the new tokens' embeddings never trained, though other weights did. Train with VocabXCallback, or make "
            "the embedding and the head trainable"
        )


def _diverged(model: Model) -> Iterator[str]:
    advice = "Training diverged: go back to an earlier checkpoint, or lower the learning rate"
    for name, weights in model.named_parameters():
        if _is_plain(weights) and weights.numel():
            lowest, highest = map(float, weights.detach().aminmax())
            if not -_MAX_WEIGHT <= lowest <= highest <= _MAX_WEIGHT:
                yield f"{name} has blown up or is not finite (from {lowest:.3g} to {highest:.3g}). {advice}"
    for matrix in filter(_is_plain, _embedding_matrices(model)):
        lengths = matrix.detach().norm(dim=1)
        if (ratio := float(lengths.max() / lengths[lengths > 0].median())) > _MAX_RELATIVE_LENGTH:
            yield f"an embedding has blown up to {ratio:,.0f} times the median's length. {advice}"
            return


def _embedding_matrices(model: Model) -> list[Any]:
    """The input matrix and the head's. One that is packed has no `weight`, and is None here."""
    modules = (model.get_input_embeddings(), model.get_output_embeddings())
    return [getattr(module, "weight", None) for module in modules if module is not None]


def _is_plain(weights: Any) -> bool:
    return weights is not None and weights.is_floating_point() and weights.element_size() > 1
