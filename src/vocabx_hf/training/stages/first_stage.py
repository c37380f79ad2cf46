"""What a finished first stage leaves on disk: the control, and all that it takes to go on from there after a kill."""

from __future__ import annotations

import json
import shutil
from itertools import count
from pathlib import Path

from safetensors.torch import load_file, save_file
from transformers import TrainerState
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import TrainOutput

from vocabx_hf.folders import beside, has_weights, holds_trained_model, work_folder
from vocabx_hf.folders.writing import atomic_write
from vocabx_hf.hints import AnyTrainer
from vocabx_hf.model.remap import unwrapped
from vocabx_hf.report.digests import digest_of_folder
from vocabx_hf.training.processes import run_on_main
from vocabx_hf.training.saving.export import Outputs
from vocabx_hf.training.saving.resume import load_weights

# In a control's folder, it names the weights that a first stage wrote there. Others are the user's, and stay.
_STAMP_FILE = ".vocabx_first_stage"


class FirstStage:
    def __init__(self, output: Path) -> None:
        self._output = output
        self.folder = work_folder(output) / "unfinished"
        """It holds the second stage's checkpoints too, and goes when the run has ended."""
        self._record = self.folder / "first_stage.json"
        self._adapter = self.folder / "first_stage.safetensors"

    @property
    def is_finished(self) -> bool:
        return run_on_main(lambda: self._record.exists() and _stamp_of(self.control) == self.identity)

    @property
    def control(self) -> Path:
        return self._output.resolve().with_name(json.loads(self._record.read_text())["control"])

    @property
    def identity(self) -> str:
        return json.loads(self._record.read_text())["identity"]

    def save(self, trainer: AnyTrainer, outputs: Outputs, result: TrainOutput) -> None:
        control = run_on_main(lambda: self._place_for_control(unwrapped(trainer.model).name_or_path))
        outputs.export(control)

        def record() -> None:
            identity = digest_of_folder(control)
            atomic_write(control / _STAMP_FILE, identity)
            self.folder.mkdir(parents=True, exist_ok=True)
            trainer.state.save_to_json(str(self.folder / TRAINER_STATE_NAME))
            if trainer.model is not unwrapped(trainer.model):  # The control has the adapter merged.
                trained = {name: p.detach().cpu() for name, p in trainer.model.named_parameters() if p.requires_grad}
                save_file(trained, self._adapter)
            atomic_write(self._record, json.dumps({"control": control.name, "identity": identity, "result": result}))

        run_on_main(record)

    def restore(self, trainer: AnyTrainer) -> TrainOutput:
        if trainer.model is unwrapped(trainer.model):
            load_weights(self.control, trainer.model)
        else:
            for name, weights in load_file(self._adapter).items():
                trainer.model.get_parameter(name).data.copy_(weights)
        trainer.state = TrainerState.load_from_json(str(self.folder / TRAINER_STATE_NAME))
        return TrainOutput(*json.loads(self._record.read_text())["result"])

    def forget(self) -> None:
        run_on_main(lambda: shutil.rmtree(self.folder, ignore_errors=True))

    def _place_for_control(self, base: str) -> Path:
        """An earlier run's control is replaced, unless this run starts from it."""
        places = (beside(self._output, "control" if number == 1 else f"control-{number}") for number in count(1))
        others = (place for place in places if place.resolve() != Path(base).resolve())
        return next(place for place in others if not holds_trained_model(place) or _stamp_of(place))


def _stamp_of(folder: Path) -> str | None:
    """The digest of the folder's weights, if a first stage wrote them."""
    stamp = folder / _STAMP_FILE
    if stamp.is_file() and has_weights(folder) and stamp.read_text() == digest_of_folder(folder):
        return stamp.read_text()
    return None
