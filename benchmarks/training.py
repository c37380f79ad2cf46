"""Train a run, once. A stopped run resumes from its checkpoint."""

import shutil
from functools import partial
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from benchmarks import models, splits
from benchmarks.results import current_code, digest, read_json, write_json

BATCH_SIZE = 8
LORA_RANK = 16
# A kill then loses a few minutes of a small model's training on a CPU.
STEPS_BETWEEN_CHECKPOINTS = 100


class Trained(NamedTuple):
    folder: Path
    seconds: float | None
    """Of all the training that made the model."""
    was_resumed: bool
    """If so, `seconds` lacks whatever was done between the last checkpoint and the kill."""


def examples_of(run, folders):
    return splits.training_examples(folders, run.task)[: run.n_examples]


def trained_pair(run, folders):
    """The control and the adapted model. The adapted model comes first, since its first stage may be the control."""
    if run.from_control:
        control = trained_control(run.control, folders)
        converted = trained(run, folders, control.folder)
        seconds = control.seconds + converted.seconds if control.seconds else None
        return control, Trained(converted.folder, seconds, control.was_resumed or converted.was_resumed)
    adapted = trained(run, folders)
    control = _own_control(run, adapted) or trained_control(run.control, folders)
    return control, adapted


def trained_control(run, folders):
    """A finished first stage with these settings and examples, whatever code trained it. Otherwise it is trained."""
    folder = _control_folder(run, folders)
    pointer = _beside(folder, ".first_stage.json")
    if pointer.exists():
        control = first_stage(folders.models / read_json(pointer))
        if control:
            return control
    return trained(run, folders)


def _control_folder(run, folders):
    return folders.models / f"{run.control.name}.{digest(examples_of(run, folders))}"


def _folder(run, folders, teacher):
    """It is named after all that the weights depend on, so that no change can meet an old model."""
    if run.is_control:
        return _control_folder(run, folders)
    inputs = [examples_of(run, folders), teacher.name if teacher else None]
    return folders.models / f"{run.name}.{digest(inputs)}.{current_code()}"


def _beside(folder, suffix):
    return folder.with_name(folder.name + suffix)


def first_stage(folder):
    """The control that a finished run of the callback has left beside its output, if any."""
    control = _beside(folder, "-control")
    if not control.exists():
        return None
    times = read_json(_beside(folder, ".times.json"))
    return Trained(control, times["first_stage_seconds"], times["was_resumed"])


def _own_control(run, model):
    """The run's first stage, if that was trained as its control would be."""
    return None if run.from_control or run.trainer_options else first_stage(model.folder)


def train_once(folder, train):
    """Call `train(stopwatch, resumes)` to leave a model in `folder`, unless an earlier call has finished."""
    times_file = _beside(folder, ".times.json")
    folder.parent.mkdir(parents=True, exist_ok=True)
    # Two queues may want the same model.
    with FileLock(_beside(folder, ".lock")):
        if not (times_file.exists() and read_json(times_file)["is_finished"]):
            from benchmarks.stopwatch import Stopwatch

            resumes = _can_resume(folder)
            stopwatch = Stopwatch(times_file, resumes)
            train(stopwatch, resumes)
            stopwatch.finish()
            _remove_checkpoints(folder)
    times = read_json(times_file)
    return Trained(folder, times["seconds"], times["was_resumed"])


def trained(run, folders, teacher=None):
    folder = _folder(run, folders, teacher)
    model = train_once(folder, partial(_train, run, examples_of(run, folders), folder, teacher))
    if _own_control(run, model):
        write_json(_beside(_control_folder(run, folders), ".first_stage.json"), folder.name)
    return model


def trained_on(run, examples, folder, start=None):
    """A run on other examples than its task's first ones. It goes on from the model in `start`, if there is one."""
    return train_once(folder, partial(_train, run, examples, folder, None, start=start))


def _remove_checkpoints(folder):
    for stage in (folder, _beside(folder, "-control"), _beside(folder, "-vocabx")):
        for checkpoint in stage.rglob("checkpoint-*"):
            shutil.rmtree(checkpoint)


def _can_resume(folder):
    # The state is the last file that a checkpoint gets.
    return any(folder.glob("checkpoint-*/trainer_state.json")) or _beside(folder, "-control").exists()


def _train(run, examples, folder, teacher, stopwatch, resumes, start=None):
    from datasets import Dataset
    from peft import LoraConfig
    from trl import SFTTrainer

    from benchmarks.unpadded import UnpaddedTrainer
    from vocabx_hf import VocabXCallback

    callbacks = [stopwatch]
    if teacher:
        callbacks.append(VocabXCallback(teacher=str(teacher), **run.options))
    elif not run.is_control:
        callbacks.append(VocabXCallback(**run.options))

    is_stock = models.device() != "cpu"
    lora = LoraConfig(r=LORA_RANK, lora_alpha=2 * LORA_RANK, target_modules="all-linear")
    trainer = (SFTTrainer if is_stock else UnpaddedTrainer)(
        model=str(start or teacher or models.MODELS[run.model].location),
        train_dataset=Dataset.from_list(examples, on_mixed_types="use_json"),
        # A model that has been trained brings its own.
        processing_class=None if start or teacher else models.base_tokenizer(run.model, run.task),
        args=_config(run, folder),
        peft_config=lora if run.lora else None,
        callbacks=callbacks,
    )
    trainer.train(resume_from_checkpoint=resumes)
    if run.is_control:
        model = trainer.model.merge_and_unload() if run.lora else trainer.model
        model.config.use_cache = True
        model.save_pretrained(folder)
        trainer.processing_class.save_pretrained(folder)


def _config(run, folder):
    from trl import SFTConfig

    dtype = models.compute_dtype(run.model)
    settings = {
        "num_train_epochs": run.epochs,
        "learning_rate": run.learning_rate,
        "per_device_train_batch_size": BATCH_SIZE,
        "max_length": None,
        "seed": run.seed,
        "bf16": dtype == "bfloat16",
        "use_cpu": models.device() == "cpu",
        "gradient_checkpointing": False,
        "save_steps": STEPS_BETWEEN_CHECKPOINTS,
        "save_total_limit": 1,
        "logging_steps": 25,
        "disable_tqdm": True,
        "report_to": "none",
        # Weights that train stay in float32.
        "model_init_kwargs": {"dtype": dtype if run.lora else "float32"},
    }
    return SFTConfig(str(folder), **settings | run.trainer_options)
