"""SmolVLM-256M reads the receipts that examples/receipts.py draws, with the callback and without."""

import hashlib
import random
import runpy
from functools import cache, partial
from pathlib import Path

from benchmarks import models, training
from benchmarks.experiment import Experiment, Job
from benchmarks.figures import SCORE_HEADER, Figures
from benchmarks.measures import Answer, summarize
from benchmarks.pairs import save_pairs
from benchmarks.results import current_code
from benchmarks.tables import Table, stored

NAME = "smolvlm-receipts"
MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
STOP_TOKEN = "<end_of_utterance>"
# The example's own, as are the training receipts.
LEARNING_RATE = 3e-4
# Each split's size and seed.
SPLITS = {"train": (400, 0), "test": (150, 2)}
# About twice the longest receipt.
MAX_NEW_TOKENS = 160
# Receipts that are read at once. It bounds the memory.
GENERATION_BATCH_SIZE = 25


@cache
def example_script():
    return runpy.run_path(str(Path(__file__).parents[2] / "examples" / "receipts.py"))


def receipts(split):
    size, seed = SPLITS[split]
    rng = random.Random(seed)
    return [example_script()["example"](rng) for _ in range(size)]


def encode_images_once(model, folder):
    """The image encoder is frozen, and is most of the work on a CPU. Its output for each image is kept in `folder`."""
    import torch
    from transformers.modeling_outputs import BaseModelOutput

    encoder = model.get_encoder(modality="image")
    stock = encoder.forward
    folder.mkdir(parents=True, exist_ok=True)

    def encoded(pixels, mask):
        path = folder / hashlib.sha256(pixels.cpu().numpy().tobytes()).hexdigest()
        if not path.exists():
            draft = path.with_suffix(".part")
            torch.save(stock(pixels[None], mask[None]).last_hidden_state[0], draft)
            draft.replace(path)
        return torch.load(path, map_location=pixels.device)

    def forward(pixel_values, patch_attention_mask, **_):
        return BaseModelOutput(torch.stack(list(map(encoded, pixel_values, patch_attention_mask))))

    encoder.forward = forward


def train(folder, is_control, stopwatch, resumes):
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    from vocabx_hf import VocabXCallback

    model, processor = example_script()["load"](MODEL)
    encode_images_once(model, folder.parent / "encoded_images")
    args = SFTConfig(
        str(folder),
        num_train_epochs=1,
        learning_rate=LEARNING_RATE,
        per_device_train_batch_size=training.BATCH_SIZE,
        max_length=None,
        bf16=False,
        use_cpu=models.device() == "cpu",
        gradient_checkpointing=False,
        save_strategy="no",
        disable_tqdm=True,
        report_to="none",
    )
    callbacks = [stopwatch] if is_control else [stopwatch, VocabXCallback()]
    data = Dataset.from_list(receipts("train"))
    trainer = SFTTrainer(model=model, processing_class=processor, train_dataset=data, args=args, callbacks=callbacks)
    trainer.train(resume_from_checkpoint=resumes)
    if is_control:
        trainer.save_model()


def read_receipts(folder, examples):
    """Through the stock loaders and `generate`."""
    from transformers import AutoModelForImageTextToText, AutoProcessor

    model = AutoModelForImageTextToText.from_pretrained(folder, dtype="float32")
    processor = AutoProcessor.from_pretrained(folder)
    encode_images_once(model, folder.parent / "encoded_images")
    stop = processor.tokenizer.convert_tokens_to_ids(STOP_TOKEN)
    answers = []
    for start in range(0, len(examples), GENERATION_BATCH_SIZE):
        batch = examples[start : start + GENERATION_BATCH_SIZE]
        texts = [_prompt_text(processor, example) for example in batch]
        inputs = processor(text=texts, images=[example["images"] for example in batch], return_tensors="pt")
        written = model.generate(**inputs, do_sample=False, max_new_tokens=MAX_NEW_TOKENS)
        for ids in written[:, inputs["input_ids"].shape[1] :].tolist():
            end = ids.index(stop) if stop in ids else len(ids)
            answers.append(Answer(processor.decode(ids[:end]), end + 1, stop in ids))
    return answers


def _prompt_text(processor, example):
    content = [{"type": "image"}, {"type": "text", "text": example["prompt"][0]["content"]}]
    return processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)


def measure(folders):
    from transformers import AutoTokenizer

    def trained(name, is_control):
        folder = folders.models / name
        return training.train_once(folder, partial(train, folder, is_control))

    adapted = trained(f"{NAME}.{current_code()}", is_control=False)
    control = training.first_stage(adapted.folder) or trained(f"{NAME}-control", is_control=True)
    examples = receipts("test")
    control_answers = read_receipts(control.folder, examples)
    adapted_answers = read_receipts(adapted.folder, examples)
    save_pairs(folders, NAME, examples, control_answers, adapted_answers)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    return {
        "control": summarize("receipts", examples, control_answers, tokenizer),
        "adapted": summarize("receipts", examples, adapted_answers, tokenizer),
    }


def images_table(results):
    table = Table(["Model, task", *SCORE_HEADER, "Length", "Runaways", "Fewer tokens"])
    if found := stored(results, [NAME]):
        figures = Figures(found)
        cells = [*figures.score_cells(), figures.pair_cell("length"), figures.pair_cell("runaways")]
        table.add(found, "SmolVLM-256M, receipts", *cells, figures.saving_cell())
    return table


EXPERIMENT = Experiment(name="images", purpose=__doc__, jobs=[Job(NAME, measure)], tables={"images": images_table})
