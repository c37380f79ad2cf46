"""Resume with the checkpoint's own vocabulary, whatever this release would learn from the data.

The trainer is made before `train` names a checkpoint, so it has a freshly learnt vocabulary by then. If that is not
the checkpoint's, the swap is undone and made again, and the data is tokenized again.
"""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import safe_open
from transformers.trainer import TRAINER_STATE_NAME

from vocabx_hf.errors import VocabXError
from vocabx_hf.hints import AnyTrainer, DataSet, Model
from vocabx_hf.model.hardware import is_sharded
from vocabx_hf.model.remap import undo_swap, unwrapped
from vocabx_hf.tokenizer.loading import repo_config
from vocabx_hf.tokenizer.manifest import MANIFEST_KEY, manifest_of
from vocabx_hf.tokenizer.vocabulary import Vocabulary
from vocabx_hf.training import upstream
from vocabx_hf.training.embeddings import lora
from vocabx_hf.training.loading import TrainerInputs
from vocabx_hf.training.processes import say
from vocabx_hf.training.swap import BeforeSwap, Swap, swap_in_trainer


def checkpoint_to_resume(folder: Path, asked: str | bool | None) -> Path | None:
    """For True, the latest checkpoint that is whole. `Trainer` would take one that a kill or a full disk cut short."""
    if not asked:
        return None
    if asked is not True:
        if not Path(asked).is_dir():
            raise VocabXError(f"{asked} is not a folder. Give resume_from_checkpoint a checkpoint's folder, or True.")
        return Path(asked)
    checkpoint = latest_checkpoint(folder)
    if not checkpoint:
        raise VocabXError(f"{folder} holds no whole checkpoint to resume from. Leave out resume_from_checkpoint.")
    return checkpoint


def latest_checkpoint(folder: Path) -> Path | None:
    # The state is the last file that a checkpoint gets.
    whole = [path.parent for path in folder.glob(f"checkpoint-*/{TRAINER_STATE_NAME}") if _is_whole(path)]
    return max(whole, key=lambda path: int(path.name.removeprefix("checkpoint-")), default=None)


def method_of(checkpoint: Path) -> str | None:
    return _manifest_in(checkpoint).get("method")


def _manifest_in(checkpoint: Path) -> dict[str, Any]:
    return repo_config(str(checkpoint), "tokenizer_config.json").get(MANIFEST_KEY, {})


def _is_whole(state: Path) -> bool:
    return state.parent.name.removeprefix("checkpoint-").isdigit() and state.read_bytes().endswith(b"\n}\n")


def adopt_checkpoint(checkpoint: Path, trainer: AnyTrainer, swap: Swap) -> None:
    """Take the checkpoint's vocabulary and, under LoRA, its choice of the matrices that train in full."""
    theirs = _manifest_in(checkpoint)
    is_other = theirs.get("fingerprint") != manifest_of(swap.tokenizer)["fingerprint"]
    whole = lora.whole_matrices_in(checkpoint, trainer.model)
    if is_other:
        _check_can_adopt(checkpoint, theirs, trainer, swap)
    elif whole <= lora.whole_matrices(trainer.model):
        return
    with lora.rewrapping(trainer, swap.tokenizer, swap.request):
        swap.request.whole |= whole
        if is_other and swap.before:
            _adopt_vocabulary(checkpoint, trainer, swap, swap.before)


def load_renamed_weights(checkpoint: Path, trainer: AnyTrainer) -> None:
    """Load the weights that `Trainer` would pass over, with only a line in its log.

    Some families' weights have other names on disk than in the model, as Pythia's head does. `from_pretrained` renames
    them, and `Trainer` does not, so the new tokens' rows would go back to how they started.
    """
    model, stored = trainer.model, set()
    if model is not unwrapped(model) or is_sharded(trainer):  # These are restored by PEFT, FSDP or DeepSpeed.
        return
    for path in checkpoint.glob("model*.safetensors"):
        with safe_open(path, "pt") as file:
            stored.update(file.keys())
    if stored - model.state_dict().keys():
        load_weights(checkpoint, model)


def load_weights(folder: Path, model: Model) -> None:
    model.load_state_dict(type(model).from_pretrained(folder, dtype=model.dtype).state_dict())


def _check_can_adopt(checkpoint: Path, theirs: Mapping[str, Any], trainer: AnyTrainer, swap: Swap) -> None:
    ours, before = manifest_of(swap.tokenizer), swap.before
    if before is None or theirs.get("method") != ours["method"] or trainer.train_dataset is not before.prepared:
        raise VocabXError(
            f"The checkpoint {checkpoint} was made with another vocabulary, so its embeddings mean other tokens. "
            "Resume with a new trainer, made from the model and with the method that the checkpoint began with."
        )


def _adopt_vocabulary(checkpoint: Path, trainer: AnyTrainer, swap: Swap, before: BeforeSwap) -> None:
    new = Vocabulary.load(checkpoint, before.tokenizer)
    current = swap.tokenizer.backend_tokenizer
    undo_swap(unwrapped(trainer.model), current, before.tokenizer.backend_tokenizer, before.embeddings)
    swap_in_trainer(trainer, swap, before.tokenizer, new)
    tokenize_again(trainer, before.inputs)
    say(f"resuming with the vocabulary of {checkpoint}, in place of the one above: {new.report}")


def tokenize_again(trainer: AnyTrainer, inputs: TrainerInputs) -> None:
    args, evaluation = trainer.args, inputs.eval_dataset
    if "input_ids" not in next(iter(trainer.train_dataset)):
        return  # With images, it is the collator that tokenizes.
    eval_packing = args.packing if args.eval_packing is None else args.eval_packing

    def prepare(data_set: DataSet, name: str, packing: bool = eval_packing) -> Any:
        formatting = inputs.formatting_func
        return upstream.prepare_dataset(trainer, data_set, packing, formatting, name)

    trainer.train_dataset = prepare(inputs.train_dataset, "train", args.packing)
    if isinstance(evaluation, Mapping):
        trainer.eval_dataset = {name: prepare(data_set, name) for name, data_set in evaluation.items()}
    elif evaluation is not None:
        trainer.eval_dataset = prepare(evaluation, "eval")
