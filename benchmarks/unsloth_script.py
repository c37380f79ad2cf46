"""A LoRA run as Unsloth's notebooks write it, with the callback added. Usage: FOLDER, which holds settings.json."""

# ruff: noqa: I001 (Unsloth must be imported first.)
import json
import sys
from pathlib import Path

from unsloth import FastLanguageModel
import torch
from datasets import Dataset
from trl import SFTConfig, SFTTrainer
from unsloth.chat_templates import train_on_responses_only

from vocabx_hf import VocabXCallback

LAYERS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]

folder = Path(sys.argv[1])
settings = json.loads((folder / "settings.json").read_text())
has_gpu = torch.cuda.is_available()

model, tokenizer = FastLanguageModel.from_pretrained(
    settings["model"], max_seq_length=2048, dtype=None if has_gpu else torch.float32, load_in_4bit=False
)
model = FastLanguageModel.get_peft_model(
    model,
    r=settings["rank"],
    lora_alpha=2 * settings["rank"],
    target_modules=LAYERS,
    use_gradient_checkpointing=False,
    random_state=settings["seed"],
)
texts = tokenizer.apply_chat_template(settings["chats"], tokenize=False)
trainer = SFTTrainer(
    model=model,
    tokenizer=tokenizer,
    train_dataset=Dataset.from_dict({"text": texts}),
    args=SFTConfig(
        output_dir=str(folder / "out"),
        dataset_text_field="text",
        num_train_epochs=1,
        per_device_train_batch_size=settings["batch_size"],
        gradient_accumulation_steps=1,
        learning_rate=settings["learning_rate"],
        warmup_steps=0,
        weight_decay=0,
        optim="adamw_torch",
        seed=settings["seed"],
        bf16=has_gpu,
        use_cpu=not has_gpu,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to="none",
    ),
    callbacks=[VocabXCallback()],
)
trainer = train_on_responses_only(trainer, "<|im_start|>user\n", "<|im_start|>assistant\n")
trainer.train()
model.save_pretrained_merged(str(folder / "merged"), tokenizer, save_method="merged_16bit")
