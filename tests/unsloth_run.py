"""A script in the style of Unsloth's notebooks, with the callback added. Usage: BACK_END BASE FOLDER

BACK_END is cpu, or gpu for the trainer that Unsloth generates on a GPU, here around a plain PEFT model.
"""

# ruff: noqa: I001 (Unsloth must be imported first.)
import json
import sys
from pathlib import Path

import unsloth
import torch
import toys
import trl
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer
from unsloth.chat_templates import train_on_responses_only

from vocabx_hf import VocabXCallback, VocabXError
from vocabx_hf.publish import plots

LAYERS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def load(back_end, base, is_lora):
    if back_end == "gpu":
        model = AutoModelForCausalLM.from_pretrained(base)
        model = get_peft_model(model, LoraConfig(r=4, target_modules=LAYERS)) if is_lora else model
        unsloth.save.patch_saving_functions(model)
        return model, AutoTokenizer.from_pretrained(base)
    settings = {"max_seq_length": 256, "dtype": torch.float32, "load_in_4bit": False, "full_finetuning": not is_lora}
    model, tokenizer = unsloth.FastLanguageModel.from_pretrained(base, **settings)
    return unsloth.FastLanguageModel.get_peft_model(model, r=4, target_modules=LAYERS) if is_lora else model, tokenizer


def run(back_end, base, folder, is_lora, own_answers):
    model, tokenizer = load(back_end, base, is_lora)
    texts = [tokenizer.apply_chat_template(row["messages"], tokenize=False) for row in toys.tickets(60)]
    settings = {"max_steps": 20, "per_device_train_batch_size": 2, "learning_rate": 1e-2, "padding_free": True}
    settings |= {"bf16": False, "use_cpu": True, "optim": "adamw_torch", "report_to": "none", "save_strategy": "no"}
    trainer = trl.SFTTrainer(
        model=model,
        tokenizer=tokenizer,
        train_dataset=Dataset.from_dict({"text": texts}),
        args=trl.SFTConfig(output_dir=str(folder / "out"), dataset_text_field="text", max_length=None, **settings),
        callbacks=[VocabXCallback(own_answers=own_answers)],
    )
    trainer = train_on_responses_only(trainer, "<|im_start|>user\n", "<|im_start|>assistant\n")
    trainer.train()
    model.save_pretrained_merged(str(folder / "merged"), tokenizer, save_method="merged_16bit")
    try:
        model.save_pretrained_gguf(str(folder / "gguf"), tokenizer)
    except VocabXError as error:
        (folder / "refusal.txt").write_text(str(error))

    ids = tokenizer.encode(texts[0])
    logits = model.eval()(input_ids=torch.tensor([ids])).logits[0, -1].tolist()
    (folder / "trained.json").write_text(json.dumps({"text": texts[0], "ids": ids, "logits": logits}))


if __name__ == "__main__":
    back_end, base, folder = sys.argv[1:]
    plots.draw = lambda *_: "<svg/>"
    if back_end == "gpu":
        unsloth.models.rl._patch_trl_rl_trainers("sft_trainer")
        unsloth.trainer._patch_trl_trainer()
    for name in ("full", "lora", "lora-stages"):
        run(back_end, base, Path(folder, name), "lora" in name, "stages" in name)
