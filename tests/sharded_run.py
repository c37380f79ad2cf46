"""Sharded runs, for `torchrun`. Usage: BASE FOLDER fsdp2|zero2|zero3 CASE...

Each process writes to a folder of its own, as on machines that share no disk. Without a GPU, the libraries need the
nudges in `on_cpus`.
"""

import json
import os
import sys
from pathlib import Path

import torch
import toys
from accelerate import PartialState
from accelerate.state import AcceleratorState, DistributedType
from datasets import Dataset
from peft import LoraConfig
from trainers import config, losses, sft

from vocabx_hf import VocabXCallback
from vocabx_hf.publish import plots

GPU = torch.cuda.is_available()
IDS = torch.arange(600, 640)[None]
BATCH_SIZE = 4


def run(base, folder, case, resumes=False, **settings):
    """`case` is "tied" or "untied", with "-lora" for an adapter or "-taught" for a teacher. `base` holds the models."""
    lora = LoraConfig(r=4, target_modules=["q_proj", "up_proj"]) if "lora" in case else None
    size = BATCH_SIZE // int(os.environ.get("WORLD_SIZE", 1))
    settings |= {"per_device_train_batch_size": size, "use_cpu": not GPU and "deepspeed" not in settings}
    args = config(folder, max_steps=4, learning_rate=1e-4, optim="adamw_torch", **settings)
    keywords = {"peft_config": lora, "eval_dataset": Dataset.from_list([toys.chat("Hello", "Yes")])}
    model = str(Path(base, case.split("-")[0]))
    # Alone, the run must take one stage as a sharded one does, and each process would resplit its batches otherwise.
    options = {"teacher": model} if "taught" in case else {} if "WORLD_SIZE" in os.environ else {"own_answers": False}
    callbacks = [VocabXCallback(vocab_size=640, disabled_steps=("token_dropout", "loops"), **options)]
    trainer = sft(model, None, toys.tickets(60), args, callbacks=callbacks, **keywords)
    trainer.train(resume_from_checkpoint=resumes or None)
    with torch.no_grad():
        logits = trainer.model.eval()(input_ids=IDS.to(trainer.args.device)).logits[0, -1].tolist()
    return {"losses": losses(trainer), "logits": logits}


def settings_of(kind):
    if kind == "fsdp2":
        options = {"version": 2, "state_dict_type": "SHARDED_STATE_DICT", "cpu_ram_efficient_loading": GPU}
        return {"fsdp": True, "fsdp_config": options}
    sizes = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
    zero = {"stage": int(kind[-1]), "reduce_bucket_size": 1 << 16, "stage3_param_persistence_threshold": 0}
    return {
        "deepspeed": dict.fromkeys(sizes, "auto") | {"zero_optimization": zero, "zero_allow_untested_optimizer": True}
    }


def on_cpus(kind):
    if kind == "fsdp2":  # Accelerate shards only on accelerators.
        init = AcceleratorState.__init__

        def with_fsdp(state, *arguments, fsdp_plugin=None, **keywords):
            init(state, *arguments, fsdp_plugin=fsdp_plugin, **keywords)
            if plugin := fsdp_plugin or vars(state).get("fsdp_plugin"):
                state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, plugin

        AcceleratorState.__init__ = with_fsdp
    else:
        import deepspeed.comm.torch

        deepspeed.comm.torch.build_shm_op = lambda: None  # It would compile C++ for minutes.
        PartialState._prepare_backend = lambda *_, **__: ("gloo", DistributedType.MULTI_CPU)
        barrier = torch.distributed.barrier
        torch.distributed.barrier = lambda *arguments, device_ids=None, **keywords: barrier(*arguments, **keywords)


if __name__ == "__main__":
    base, folder, kind, *cases = sys.argv[1:]
    plots.draw = lambda *_: "<svg/>"
    if not GPU:
        on_cpus(kind)
    for case in cases:
        own = Path(folder, case, os.environ["RANK"])
        if case.endswith("resumed"):
            settings = settings_of(kind) | {"save_strategy": "steps", "save_steps": 2}
            run(base, shared := Path(folder, "checkpoints"), case, **settings)
            result = run(base, own, case, str(shared / "checkpoint-2"), **settings_of(kind))
        else:
            result = run(base, own, case, **settings_of(kind))
        Path(folder, f"{case}-{os.environ['RANK']}.json").write_text(json.dumps(result))
    PartialState().wait_for_everyone()
    os._exit(0)
