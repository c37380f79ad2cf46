"""TRL's own `sft` script with the callback added: `vocabx sft`, and the module that each of its processes runs."""

from __future__ import annotations

import json
import subprocess
import sys
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.distributed.run import get_args_parser
from trl import DatasetMixtureConfig, ModelConfig, ScriptArguments, SFTConfig, TrlParser
from trl.scripts import sft

from vocabx_hf.errors import VocabXError, first_line
from vocabx_hf.prices import Prices
from vocabx_hf.training import upstream
from vocabx_hf.training.callback import VocabXCallback, added_to_trainers


@dataclass
class VocabXArguments:
    vocabx: str | None = field(
        default=None, metadata={"help": "The callback's options: a JSON object, or a mapping in the YAML file."}
    )


def launch(words: list[str]) -> None:
    """As in `trl sft`, the arguments that the script does not know are the launcher's."""
    *parsed, others = _parse(words)
    _callback(parsed[-1].vocabx)
    if not others and torch.cuda.device_count() <= 1:
        _train(*parsed)
        return
    if get_args_parser().parse_known_args([*others, "script"])[1]:
        launcher = ["accelerate.commands.launch", *upstream.with_accelerate_config(others)]
    else:
        launcher = ["torch.distributed.run", "--nproc_per_node", str(max(torch.cuda.device_count(), 1)), *others]
    if code := subprocess.run([sys.executable, "-m", *launcher, "--module", __name__, *words]).returncode:
        raise VocabXError(f"{' '.join(launcher)} stopped with the code {code}. Its error is above.")


def _parse(words: list[str]) -> tuple[Any, ...]:
    parser = TrlParser((*sft.make_parser().dataclass_types, VocabXArguments), prog="vocabx sft")
    try:
        return parser.parse_args_and_config(list(words), return_remaining_strings=True)
    except ValueError as error:
        raise VocabXError(f"TRL refused the arguments: {first_line(error)}.") from error


def _callback(given: Any) -> VocabXCallback:
    try:
        options = dict(json.loads(given) if isinstance(given, str) else given or {})
        if isinstance(options.get("prices"), dict):
            options["prices"] = Prices(**options["prices"])
    except (TypeError, ValueError) as error:
        raise VocabXError(
            f"""vocabx={given!r} cannot be read ({first_line(error)}). Write, say, '{{"preset": "safe"}}'."""
        ) from error
    return VocabXCallback(**options)


def _train(
    script: ScriptArguments, training: SFTConfig, model: ModelConfig, data: DatasetMixtureConfig, ours: VocabXArguments
) -> None:
    if not (model.model_name_or_path and (script.dataset_name or data.datasets)):
        raise VocabXError("Give --model_name_or_path, and --dataset_name or `datasets`, as for `trl sft`.")
    with added_to_trainers(_callback(ours.vocabx)):
        sft.main(script, training, model, data)


if __name__ == "__main__":
    _train(*_parse(sys.argv[1:])[:-1])
