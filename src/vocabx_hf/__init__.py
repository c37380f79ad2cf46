"""Learn a vocabulary from a task's data and swap it into a model while TRL fine-tunes it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from vocabx_hf.errors import VocabXError
from vocabx_hf.options import VocabXConfig
from vocabx_hf.prices import Prices

if TYPE_CHECKING:
    from vocabx_hf.measure.evaluation import evaluate, rejudge
    from vocabx_hf.model.remap import resize_and_remap_embeddings
    from vocabx_hf.training.callback import VocabXCallback, VocabXSFTTrainer, make_sft_trainer
    from vocabx_hf.vocabulary.trainer import VocabXTokenizerTrainer

__version__ = "0.3.0"
__all__ = [
    "Prices",
    "VocabXCallback",
    "VocabXConfig",
    "VocabXError",
    "VocabXSFTTrainer",
    "VocabXTokenizerTrainer",
    "evaluate",
    "make_sft_trainer",
    "rejudge",
    "resize_and_remap_embeddings",
]

# Imported on first use, so that `import vocabx_hf` loads none of torch, transformers and numba.
_HOMES = {
    "VocabXCallback": "training.callback",
    "VocabXSFTTrainer": "training.callback",
    "VocabXTokenizerTrainer": "vocabulary.trainer",
    "evaluate": "measure.evaluation",
    "make_sft_trainer": "training.callback",
    "rejudge": "measure.evaluation",
    "resize_and_remap_embeddings": "model.remap",
}


def __getattr__(name: str) -> Any:
    from vocabx_hf.errors import needs_train_extra

    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with needs_train_extra(name):
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
