"""One fine-tune through the callback, scored by its answers. A stopped run resumes, and a finished one is stored."""

import json
import shutil
import sys
import time
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from importlib.metadata import version
from pathlib import Path

import numpy as np
import tasks

RESULTS = Path(__file__).parent / "results" / "accuracy"


def stored(name):
    path = RESULTS / f"{name}.json"
    return json.loads(path.read_text()) if path.exists() else None


def store(name, result):
    result["versions"] = {each: version(each) for each in ("vocabx-hf", "torch", "transformers", "trl")}
    RESULTS.mkdir(parents=True, exist_ok=True)
    (RESULTS / f"{name}.json").write_text(json.dumps(result, indent=2) + "\n")


def finish_chosen(jobs):
    """Of the (run, split) pairs, those that the command line picks."""
    corpora, models, *patterns = sys.argv[1:] or (None, None)
    for run, split in jobs if corpora else ():
        if any(fnmatch(run.name, pattern) for pattern in patterns or ["*"]):
            run.finish(corpora, models, split)


def comparison(pairs):
    """A row for each measure, from each seed's (control's result, ours). The interval is a paired bootstrap."""
    for name, key in (("exact match", "exact"), ("copied values", "values"), ("chrF", "chrf")):
        if pairs and f"{key}_by_example" in pairs[0][0]:
            control, ours = np.mean([[_by_example(result, key) for result in pair] for pair in pairs], axis=0)
            resamples = np.random.default_rng(0).integers(len(ours), size=(5_000, len(ours)))
            low, high = np.percentile((ours - control)[resamples].mean(axis=1), (2.5, 97.5))
            before, after = np.sum([[result["generated_tokens"] for result in pair] for pair in pairs], axis=0)
            difference = f"{(ours - control).mean():+.1f} ({low:+.1f} to {high:+.1f})"
            yield name, f"{control.mean():.1f}", f"{ours.mean():.1f}", difference, f"{1 - after / before:.1%}"


def _merit(result):
    if "bits_per_byte" in result:
        return -result["bits_per_byte"]
    return sum(_by_example(result, key).mean() for key in ("exact", "values", "chrf") if f"{key}_by_example" in result)


def _by_example(result, key):
    text = result[f"{key}_by_example"]
    return np.array(text.split(), float) if key == "chrf" else 100 * np.array(list(text), float)


@dataclass(frozen=True)
class Run:
    model: str
    task: str
    n_examples: int
    epochs: int
    learning_rate: float
    seed: int = 0
    control: bool = False
    vocab_size: int | None = None
    """With `control`, the base is pruned to this size and gets no new token, which makes a search quicker."""
    adapter: str | None = None
    """`lora` or `qlora`, at rank 16 on every linear layer."""
    runtime: str | None = None
    rounds: int = 0
    """Further fine-tunes of at most two epochs, each from the weights of the last."""

    @property
    def name(self):
        size = f"-{self.vocab_size}" if self.vocab_size else ""
        side = "-".join(filter(None, (self.adapter, self.runtime, "control" if self.control else "vocabx")))
        epochs = f"{self.epochs}{f'+{min(self.epochs, 2)}' * self.rounds}"
        return f"{self.model}-{self.task}-{self.n_examples}x{epochs}-{self.learning_rate:g}-{side}{size}-{self.seed}"

    @property
    def its_control(self):
        return replace(self, control=True)

    @property
    def options(self):
        if not self.control:
            return {"vocab_size": self.vocab_size, "runtime": self.runtime}
        if self.vocab_size:
            return {"vocab_size": self.vocab_size, "max_macros": 0, "max_subwords": 0, "protect": "none"}
        return {"method": "none"}

    @property
    def precision(self):
        """`mixed` is that of precision.py."""
        import torch

        from vocabx_hf.model.hardware import has_fast_bfloat16

        if not has_fast_bfloat16() or (self.model == "pythia" and torch.cuda.is_available()):
            return "float32"
        return "mixed" if self.model == "pythia" else "bfloat16"

    def result(self, split):
        return stored(f"{self.name}.{split}")

    def finish(self, corpora, models, split):
        """Train into a folder of `models`, score on `split` and store the result, unless that is done."""
        if self.result(split):
            return
        store(
            f"{self.name}.{split}", self.score(tasks.examples(corpora, self.task, split), self.trained(corpora, models))
        )

    def at_its_best(self, corpora=None, models=None):
        """The run with as many rounds as improve its validation scores. Without folders, None if that is not known."""
        further = replace(self, rounds=self.rounds + 1)
        for run in (self, further) if corpora else ():
            run.finish(corpora, models, "validation")
        if not all(results := (self.result("validation"), further.result("validation"))):
            return None
        return further.at_its_best(corpora, models) if _merit(results[1]) > _merit(results[0]) else self

    def trained(self, corpora, models):
        folder = Path(models, self.name)
        if not (folder / "vocabx_report.json").exists():
            last = self.rounds and str(replace(self, rounds=self.rounds - 1).trained(corpora, models))
            self.train(
                tasks.examples(corpora, self.task, "train")[: self.n_examples], folder, last or tasks.MODELS[self.model]
            )
        for checkpoint in folder.glob("checkpoint-*"):
            shutil.rmtree(checkpoint)
        return folder

    def train(self, examples, folder, start):
        import torch
        from datasets import Dataset
        from peft import LoraConfig
        from precision import use_bfloat16
        from transformers import AutoTokenizer, BitsAndBytesConfig
        from trl import SFTConfig, SFTTrainer
        from unpadded import UnpaddedTrainer

        from vocabx_hf import VocabXCallback

        tokenizer = AutoTokenizer.from_pretrained(start)
        tokenizer.chat_template = tokenizer.chat_template or tasks.CHAT_TEMPLATE
        gpu, loading = torch.cuda.is_available(), {"dtype": "float32"}
        if self.adapter == "qlora":
            loading["quantization_config"] = BitsAndBytesConfig(
                load_in_4bit=True,
                bnb_4bit_quant_type="nf4",
                bnb_4bit_compute_dtype=self.precision.replace("mixed", "float32"),
            )
        args = SFTConfig(
            str(folder),
            num_train_epochs=min(self.epochs, 2) if self.rounds else self.epochs,
            learning_rate=self.learning_rate,
            per_device_train_batch_size=8,
            max_length=None,
            seed=self.seed + self.rounds,
            bf16=self.precision == "bfloat16",
            use_cpu=not gpu,
            gradient_checkpointing=False,
            save_steps=200,
            save_total_limit=1,
            logging_steps=50,
            disable_tqdm=True,
            model_init_kwargs=loading,
        )
        trainer = (SFTTrainer if gpu else UnpaddedTrainer)(
            model=start,
            train_dataset=Dataset.from_list(examples),
            processing_class=tokenizer,
            args=args,
            peft_config=self.adapter and LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"),
            callbacks=[VocabXCallback(**self.options)],
        )
        if self.precision == "mixed":
            use_bfloat16(trainer.model)
        trainer.train(resume_from_checkpoint=any(folder.glob("checkpoint-*")))

    def score(self, examples, folder):
        import torch
        from precision import use_bfloat16
        from transformers import AutoModelForCausalLM, AutoTokenizer

        model = AutoModelForCausalLM.from_pretrained(folder, dtype=self.precision.replace("mixed", "float32"))
        if self.precision == "mixed":
            use_bfloat16(model, frozen=True)
        model.to("cuda" if torch.cuda.is_available() else "cpu")
        start, measure = time.monotonic(), self._likelihood if self.task in tasks.TOO_HARD else self._answers
        return {
            **measure(model, AutoTokenizer.from_pretrained(folder), examples, folder),
            "new_tokens": json.loads((folder / "vocabx_report.json").read_text())["rows"]["new"],
            "device": str(model.device),
            "precision": self.precision,
            "scoring_seconds": round(time.monotonic() - start),
        }

    def _answers(self, model, tokenizer, examples, folder):
        from vocabx_hf.measure.generation import generate_answers

        answers = generate_answers(model, tokenizer, examples)
        written = [{"reference": answer.reference, "answer": answer.text} for answer in answers]
        (folder / f"answers-{len(answers)}.json").write_text(json.dumps(written, indent=1))
        return {**tasks.scores(self.task, examples, answers), "generated_tokens": sum(len(a.ids) for a in answers)}

    def _likelihood(self, model, tokenizer, examples, _):
        from vocabx_hf.corpus.rendering.render import Renderer
        from vocabx_hf.measure.generation import bits_per_byte

        examples, renderer = examples[:300], Renderer(tokenizer)
        n_tokens = sum(
            len(tokenizer.encode(prompt + reference)) - len(tokenizer.encode(prompt)) + 1
            for prompt, reference, _ in map(renderer.last_question, examples)
        )
        bits = bits_per_byte(model, tokenizer, list(map(renderer.render, examples)))
        return {"bits_per_byte": round(bits, 4), "reference_tokens": n_tokens}
