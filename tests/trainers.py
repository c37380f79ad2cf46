"""Stock TRL settings for tiny, quick runs."""

from datasets import Dataset
from trl import SFTConfig, SFTTrainer

# The callback's options for one stage, on the batches as the collator made them.
STOCK_BATCHES = {"own_answers": False, "disabled_steps": ("token_dropout", "loops")}


def config(folder, kind=SFTConfig, **changes):
    settings = {
        "max_steps": 3,
        "per_device_train_batch_size": 4,
        "learning_rate": 1e-2,
        "logging_steps": 1,
        "save_strategy": "no",
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "report_to": "none",
        "disable_tqdm": True,
    }
    return kind(str(folder), **settings | changes)


def sft(model, tokenizer, rows, args, make=SFTTrainer, **keywords):
    data = Dataset.from_list(rows) if isinstance(rows, list) else rows
    return make(model=model, processing_class=tokenizer, train_dataset=data, args=args, **keywords)


def losses(trainer):
    logs = trainer.state.log_history
    return [value for log in logs for name, value in log.items() if name.endswith("loss") and name != "train_loss"]
