"""One fine-tune, scored by its answers. A stopped run resumes, and a finished one is stored."""

import json
import shutil
import sys
import time
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from fnmatch import fnmatch
from pathlib import Path
from unittest.mock import patch

import numpy as np
import tasks
from common import RESULTS, digest, key_of

HEADER = ["Measure", "Control", "Ours", "Difference, 95% interval", "Fewer tokens", "Length", "Do not stop"]


def chosen(run):
    """Whether the command line, which is CORPORA MODELS [PATTERN ...], picks the run."""
    return len(sys.argv) > 2 and any(fnmatch(run.name, pattern) for pattern in sys.argv[3:] or ["*"])


def finish_chosen(jobs):
    """Each job is (run, split, sampling)."""
    for run, *scoring in jobs:
        if chosen(run):
            run.finish(*sys.argv[1:3], *scoring)


def by_example(result, measure):
    return np.array(result["by_example"][measure].split(), float)


def comparison(pairs):
    """A row for each measure, from each seed's (control's result, ours). The interval is a paired bootstrap."""
    for measure in pairs[0][0]["by_example"] if pairs else ():
        control, ours = np.mean([[by_example(result, measure) for result in pair] for pair in pairs], axis=0)
        resamples = np.random.default_rng(0).integers(len(ours), size=(5_000, len(ours)))
        low, high = np.percentile((ours - control)[resamples].mean(axis=1), (2.5, 97.5))
        difference = f"{(ours - control).mean():+.1f} ({low:+.1f} to {high:+.1f})"
        yield measure, f"{control.mean():.1f}", f"{ours.mean():.1f}", difference, *_lengths(pairs)


def saving(result):
    """It compares a model's answers that stop with those same answers in the base's tokens."""
    return 1 - result["tokens"] / result["base_tokens"]


def _lengths(pairs):
    """Over the answers that stop."""
    control, ours = (
        {key: sum(result[key] for result in side) for key in ("answers", "stopped", "tokens", "base_tokens")}
        for side in zip(*pairs, strict=True)
    )
    return (
        f"{saving(ours):.0%}",
        " and ".join(f"{each['base_tokens'] / each['stopped']:.0f}" for each in (control, ours)),
        " and ".join(f"{1 - each['stopped'] / each['answers']:.1%}" for each in (control, ours)),
    )


def summary(task, examples, answers, base, training):
    """The measures, and what the answers that stop take in their own tokens and in those of the tokenizer `base`."""
    scores = defaultdict(list)
    for example, answer in zip(examples, answers, strict=True):
        for measure, score in tasks.scores(task, example, answer, training).items():
            scores[measure].append(score)
    stopped = [answer for answer in answers if answer.stopped]
    words = [answer.text.split() for answer in stopped]
    trigrams = [tuple(each[at : at + 3]) for each in words for at in range(len(each) - 2)]
    return {
        "scores": {measure: round(float(np.mean(each)), 2) for measure, each in sorted(scores.items())},
        "answers": len(answers),
        "stopped": len(stopped),
        "tokens": sum(answer.n_tokens for answer in stopped),
        "base_tokens": sum(len(base.tokenize(answer.text)) + 1 for answer in stopped),
        "distinct_trigrams": round(len(set(trigrams)) / max(len(trigrams), 1), 4),
        "by_example": {measure: " ".join(f"{s:.0f}" for s in each) for measure, each in sorted(scores.items())},
    }


def prompt_text(tokenizer, example):
    tools = example.get("tools")
    return tokenizer.apply_chat_template(example["prompt"], tools=tools, add_generation_prompt=True, tokenize=False)


def max_characters(examples):
    """Twice the longest reference, so that only an answer that runs away meets it."""
    return 2 * max(len(json.dumps(example["completion"][0], ensure_ascii=False)) for example in examples)


@contextmanager
def calibration_seconds():
    """A list that gets the CPU time of each calibration."""
    from vocabx_hf.training import trainer

    calibrate, seconds = trainer.calibrate, []

    def timed(*arguments, **options):
        start = time.process_time()
        calibrate(*arguments, **options)
        seconds.append(time.process_time() - start)

    with patch.object(trainer, "calibrate", timed):
        yield seconds


@dataclass(frozen=True)
class Run:
    model: str
    task: str
    n_examples: int
    epochs: int
    learning_rate: float
    seed: int = 0
    control: bool = False
    """A control is the same script without the callback."""
    adapter: str | None = None
    """`lora` or `qlora`, at rank 16 on every linear layer."""
    n_tests: int | None = None
    options: tuple[tuple[str, object], ...] = ()
    """The callback's."""

    @property
    def name(self):
        options = [f"{name}={'+'.join(value) if isinstance(value, tuple) else value}" for name, value in self.options]
        side = "-".join(filter(None, (self.adapter, "control" if self.control else "vocabx", *options)))
        return f"{self.model}-{self.task}-{self.n_examples}x{self.epochs}-{self.learning_rate:g}-{side}-{self.seed}"

    @property
    def its_control(self):
        return replace(self, control=True, options=())

    def training_examples(self, corpora):
        return tasks.examples(corpora, self.task, "train")[: self.n_examples]

    def key(self, corpora):
        return key_of(asdict(self), self.training_examples(corpora), uses_product=not self.control)

    def path(self, split, sampling=()):
        return RESULTS / "accuracy" / f"{'.'.join([self.name, split, *map(str, sampling)])}.json"

    def result(self, split, sampling=()):
        """`sampling` is (temperature, top-p), or empty for greedy answers."""
        path = self.path(split, sampling)
        return json.loads(path.read_text()) if path.exists() else None

    def finish(self, corpora, models, split, sampling=()):
        """Train into a folder of `models`, and score on `split`, unless this code has done so on this data."""
        examples = tasks.examples(corpora, self.task, split)[: self.n_tests]
        key = self.key(corpora) | {"scored_on": digest(examples)}
        if (self.result(split, sampling) or {}).get("key") != key:
            folder = self.trained(corpora, models)
            result = self.score(examples, folder, self.training_examples(corpora), sampling)
            result |= json.loads((folder / "seconds.json").read_text())
            self.path(split, sampling).parent.mkdir(exist_ok=True)
            self.path(split, sampling).write_text(json.dumps({**result, "key": key}, indent=1) + "\n")

    def trained(self, corpora, models):
        folder = Path(models, f"{self.name}.{digest(self.key(corpora))}")
        if not (folder / "seconds.json").exists():
            self.train(self.training_examples(corpora), folder)
        for checkpoint in folder.glob("checkpoint-*"):
            shutil.rmtree(checkpoint)
        return folder

    def base_tokenizer(self):
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(tasks.MODELS[self.model])
        own = tasks.TOOL_TEMPLATE if self.task in ("tool_calls", "one_tool") else tokenizer.chat_template
        tokenizer.chat_template = own or tasks.CHAT_TEMPLATE
        return tokenizer

    @property
    def dtype(self):
        """What it computes in. Pythia's attention scores are too large for bfloat16."""
        from vocabx_hf.model.hardware import has_fast_bfloat16

        return "bfloat16" if self.model != "pythia" and has_fast_bfloat16() else "float32"

    def train(self, examples, folder):
        import torch
        from datasets import Dataset
        from peft import LoraConfig
        from transformers import BitsAndBytesConfig
        from trl import SFTConfig, SFTTrainer
        from unpadded import UnpaddedTrainer

        start, gpu, callbacks = time.process_time(), torch.cuda.is_available(), []
        loading = {"dtype": self.dtype if self.adapter else "float32"}  # Weights that train stay in float32.
        if self.adapter == "qlora":
            loading["quantization_config"] = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        if not self.control:
            from vocabx_hf import VocabXCallback

            callbacks.append(VocabXCallback(**dict(self.options)))
        args = SFTConfig(
            str(folder),
            num_train_epochs=self.epochs,
            learning_rate=self.learning_rate,
            per_device_train_batch_size=8,
            max_length=None,
            seed=self.seed,
            bf16=self.dtype == "bfloat16",
            use_cpu=not gpu,
            gradient_checkpointing=False,
            save_steps=100,
            save_total_limit=1,
            logging_steps=25,
            disable_tqdm=True,
            model_init_kwargs=loading,
        )
        trainer = (SFTTrainer if gpu else UnpaddedTrainer)(
            model=tasks.MODELS[self.model],
            train_dataset=Dataset.from_list(examples, on_mixed_types="use_json"),
            processing_class=self.base_tokenizer(),
            args=args,
            peft_config=self.adapter and LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"),
            callbacks=callbacks,
        )
        with calibration_seconds() as calibrating:
            trainer.train(resume_from_checkpoint=any(folder.glob("checkpoint-*")))
        if self.control:
            model = trainer.model.merge_and_unload() if self.adapter else trainer.model
            model.config.use_cache = True
            model.save_pretrained(folder)
            trainer.processing_class.save_pretrained(folder)
        seconds = {"training_seconds": time.process_time() - start, "calibration_seconds": sum(calibrating)}
        (folder / "seconds.json").write_text(json.dumps({name: round(each) for name, each in seconds.items()}))

    def score(self, examples, folder, training, sampling=()):
        import decoding
        import torch
        from transformers import AutoModelForCausalLM, AutoTokenizer

        device = "cuda" if torch.cuda.is_available() else "cpu"
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=self.dtype).to(device)
        tokenizer = AutoTokenizer.from_pretrained(folder)
        prompts = [tokenizer.encode(prompt_text(tokenizer, each), add_special_tokens=False) for each in examples]
        answers = decoding.answers(model, tokenizer, prompts, max_characters(examples), *sampling)
        name = "-".join(map(str, [folder.name, len(examples), *sampling]))
        folder.with_name(f"{name}.answers.json").write_text(json.dumps(answers, indent=1))
        result = summary(self.task, examples, answers, self.base_tokenizer(), training)
        return result | {"device": device, "dtype": self.dtype}
