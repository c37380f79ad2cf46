"""A run with checkpoints, for tests that need it in a process of its own. Usage: FOLDER MODE KIND...

MODE is whole, kill or resume. KIND is full, lora or renamed, with "-stages" for two. Each has a folder in FOLDER.
"""

import hashlib
import json
import os
import signal
import sys
from pathlib import Path

import toys
from accelerate import PartialState
from datasets import Dataset
from peft import LoraConfig
from trainers import config, losses, sft
from transformers import TrainerCallback

from vocabx_hf import VocabXCallback
from vocabx_hf.publish import plots
from vocabx_hf.vocabulary.learner import Learner

# Its head has another name on disk than in the model.
RENAMED = {"model_type": "gpt_neox", "tie_word_embeddings": False}


class Kill(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == 3:
            self.kill()

    def kill(self):
        os.kill(os.getpid(), signal.SIGKILL)


def run(folder, kind, mode, **options):
    """The first checkpoint counts as the best, so that loading it at the end changes the weights."""
    tokenizer = toys.tokenizer()
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    args = config(folder, max_steps=6, save_strategy="steps", save_steps=2, eval_strategy="steps", eval_steps=2, **best)
    trainer = sft(
        toys.model(tokenizer, **(RENAMED if kind == "renamed" else {})),
        tokenizer,
        toys.tickets(60),
        args,
        eval_dataset=Dataset.from_list(toys.tickets(8, seed=1)),
        peft_config=LoraConfig(r=4, target_modules=["q_proj"]) if "lora" in kind else None,
        callbacks=[
            VocabXCallback(**{"vocab_size": 1024, "own_answers": "stages" in kind} | options),
            *([Kill()] if mode == "kill" else []),
        ],
    )
    trainer.train(resume_from_checkpoint=mode == "resume")
    weights = b"".join(parameter.detach().numpy().tobytes() for parameter in trainer.model.parameters())
    logged = losses(trainer)
    return {"losses": logged, "final": trainer.evaluate()["eval_loss"], "weights": hashlib.sha256(weights).hexdigest()}


if __name__ == "__main__":
    builds, build = [], Learner.learn
    Learner.learn = lambda *arguments: builds.append(1) or build(*arguments)
    plots.draw = lambda *_: "<svg/>"
    folder, mode, *kinds = sys.argv[1:]
    for kind in kinds:
        builds.clear()
        result = run(Path(folder, kind), kind, mode)
        Path(folder, kind, f"rank{os.environ.get('RANK', 0)}.json").write_text(json.dumps([result, len(builds)]))
    # Gloo's threads can abort the interpreter if it shuts down just after a collective.
    PartialState().wait_for_everyone()
    os._exit(0)
