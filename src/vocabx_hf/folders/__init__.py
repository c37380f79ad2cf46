"""The files of a model's folder, and the folders that go beside it."""

from fnmatch import fnmatch
from pathlib import Path

REPORT_FILE = "vocabx_report.json"
TOKENS_FILE = "vocabx_tokens.tsv"
PRICES_FILE = "vocabx_prices.json"
PAGE_FILE = "vocabx_report.html"
ANSWERS_FILE = "vocabx_answers.jsonl"
SEEN_FILE = "vocabx_seen.bin"
# In config.json, until the model has been trained: what sets the new embeddings' learning rate.
UNTRAINED_KEY = "untrained_rows"
DECOY_FILE = "tokenizer.model"
# llm-compressor keeps draft layers in the last, which the index names.
WEIGHT_FILES = ("model.safetensors", "model-*.safetensors", "model.safetensors.index.json", "model_mtp.safetensors")
ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")
MODEL_FILES = (
    *WEIGHT_FILES, *ADAPTER_FILES, "config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json",
    "special_tokens_map.json", "chat_template.jinja", "additional_chat_templates", "tokenization_vocabx.py",
    "preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json", REPORT_FILE,
    PAGE_FILE, TOKENS_FILE, PRICES_FILE, "vocabx_sources.svg", "vocabx_curve.svg", "README.md", DECOY_FILE,
)  # fmt: skip
# Another tokenizer's files, which some loaders prefer to tokenizer.json.
STALE_FILES = ("vocab.json", "merges.txt", "tokenizer.model", "added_tokens.json")


def model_files(folder: Path, patterns: tuple[str, ...] = MODEL_FILES) -> list[Path]:
    """The files of a folder that are of the kinds that we write, and not strays."""
    return sorted(path for path in folder.glob("*") if any(fnmatch(path.name, pattern) for pattern in patterns))


def has_weights(folder: Path) -> bool:
    return bool(model_files(folder, WEIGHT_FILES))


def has_adapter(folder: Path) -> bool:
    return bool(model_files(folder, ("adapter_model.*",)))


def holds_trained_model(folder: Path) -> bool:
    """A model whose vocabulary was only swapped can be made again in a minute, and is none."""
    if has_adapter(folder) or (folder / "optimizer.pt").exists():
        return True
    config = folder / "config.json"
    is_untrained = config.is_file() and f'"{UNTRAINED_KEY}"'.encode() in config.read_bytes()
    return bool(model_files(folder, (*WEIGHT_FILES, "pytorch_model*"))) and not is_untrained


def beside(output: Path, suffix: str) -> Path:
    output = output.resolve()
    return output.with_name(f"{output.name}-{suffix}")


def control_folder(output: Path) -> Path:
    return beside(output, "control")


def work_folder(output: Path) -> Path:
    """For prompts, answers and unfinished work. They stay out of the model's folder, which any tool may publish."""
    return beside(output, "vocabx")
