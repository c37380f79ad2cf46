"""Train SmolVLM-256M on the receipts of examples/receipts.py, with the callback and without, and compare the answers.

    python benchmarks/images.py [MODELS]    run what is missing, then print the table

The trained models go into MODELS. The image encoder is frozen, so its output for each image is kept there too. With
the Python of an environment that has vLLM in VOCABX_VLLM_PYTHON, it also serves our folder there.
"""

import hashlib
import json
import os
import random
import runpy
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from common import HERE, RESULTS, digest, key_of, print_table
from runs import HEADER, comparison, summary

from vocabx_hf.corpus.examples.images import Picture
from vocabx_hf.folders.writing import replacing_file

sys.path.append(str(HERE.parent / "tests"))

MODEL, LEARNING_RATE, BATCH_SIZE, MAX_NEW_TOKENS = "HuggingFaceTB/SmolVLM-256M-Instruct", 3e-4, 8, 160
# Each split's size and seed. The training receipts are the example's own.
SPLITS = {"train": (400, 0), "validation": (40, 1), "test": (150, 2)}
N_SERVED = 50  # vLLM encodes each image anew, which takes seconds on a CPU.


def script():
    return runpy.run_path(str(HERE.parent / "examples" / "receipts.py"))


def receipts(split):
    size, seed = SPLITS[split]
    draw, generator = script()["example"], random.Random(seed)
    return [draw(generator) for _ in range(size)]


def encode_once(model, models):
    import torch
    from transformers.modeling_outputs import BaseModelOutput

    encoder, folder = model.get_encoder(modality="image"), Path(models, "encoded_images")
    stock = encoder.forward
    folder.mkdir(parents=True, exist_ok=True)

    def encoded(pixels, mask):
        path = folder / hashlib.sha256(pixels.cpu().numpy().tobytes()).hexdigest()
        if not path.exists():
            with replacing_file(path) as draft:
                torch.save(stock(pixels[None], mask[None]).last_hidden_state[0], draft)
        return torch.load(path)

    def forward(pixel_values, patch_attention_mask, **_):
        return BaseModelOutput(torch.stack(list(map(encoded, pixel_values, patch_attention_mask))))

    encoder.forward = forward


def key(side):
    answers = [example["completion"] for example in receipts("train")]
    return key_of([MODEL, LEARNING_RATE, BATCH_SIZE, side], answers, uses_product=side != "control")


def trained(side, models):
    import torch
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    from vocabx_hf import VocabXCallback

    folder = Path(models, f"smolvlm-receipts-{side}.{digest(key(side))}")
    if (folder / "seconds.json").exists():
        return folder
    start = time.process_time()
    model, processor = script()["load"](MODEL)
    encode_once(model, models)
    args = SFTConfig(
        str(folder),
        num_train_epochs=1,
        learning_rate=LEARNING_RATE,
        per_device_train_batch_size=BATCH_SIZE,
        max_length=None,
        bf16=False,
        use_cpu=not torch.cuda.is_available(),
        gradient_checkpointing=False,
        save_strategy="no",
        logging_steps=5,
        disable_tqdm=True,
    )
    data, callbacks = Dataset.from_list(receipts("train")), [] if side == "control" else [VocabXCallback()]
    trainer = SFTTrainer(model=model, processing_class=processor, train_dataset=data, args=args, callbacks=callbacks)
    trainer.train()
    if side == "control":
        trainer.save_model()
    (folder / "seconds.json").write_text(json.dumps(round(time.process_time() - start)))
    return folder


def prompt_text(processor, example):
    content = [{"type": "image"}, {"type": "text", "text": example["prompt"][0]["content"]}]
    return processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)


def answers(folder, examples, models):
    """Through the stock loaders and `generate`."""
    from decoding import Answer
    from transformers import AutoModelForImageTextToText, AutoProcessor

    model = AutoModelForImageTextToText.from_pretrained(folder, dtype="float32")
    processor = AutoProcessor.from_pretrained(folder)
    encode_once(model, models)
    stop = processor.tokenizer.convert_tokens_to_ids("<end_of_utterance>")
    for start in range(0, len(examples), 25):
        batch = examples[start : start + 25]
        texts = [prompt_text(processor, example) for example in batch]
        inputs = processor(text=texts, images=[example["images"] for example in batch], return_tensors="pt")
        written = model.generate(**inputs, do_sample=False, max_new_tokens=MAX_NEW_TOKENS)
        for ids in written[:, inputs["input_ids"].shape[1] :].tolist():
            end = [*ids, stop].index(stop)
            yield Answer(processor.decode(ids[:end]), end + 1, stop in ids)


def as_request(example):
    image = {"url": Picture(example["images"][0]).as_data_url()}
    content = [{"type": "image_url", "image_url": image}, {"type": "text", "text": example["prompt"][0]["content"]}]
    return {"model": "ours", "messages": [{"role": "user", "content": content}], "max_tokens": MAX_NEW_TOKENS}


def compare_with_vllm(models):
    """Count the test receipts for which vLLM reads the ids and writes the answer that transformers does."""
    from servers import vllm
    from transformers import AutoProcessor

    folder, examples = trained("vocabx", models), receipts("test")[:N_SERVED]
    processor = AutoProcessor.from_pretrained(folder)

    def ask(example):
        asked = as_request(example) | {"temperature": 0, "return_token_ids": True}
        return server.ask("/v1/chat/completions", timeout=1800, **asked)

    with vllm(folder) as server, ThreadPoolExecutor(BATCH_SIZE) as pool:
        replies = list(pool.map(ask, examples))
    counts = {"receipts": len(examples), "same_ids": 0, "same_answers": 0}
    for example, reply, answer in zip(examples, replies, answers(folder, examples, models), strict=True):
        (ids,) = processor(text=prompt_text(processor, example), images=example["images"])["input_ids"]
        counts["same_ids"] += reply["prompt_token_ids"] == ids
        counts["same_answers"] += reply["choices"][0]["message"]["content"] == answer.text
    path_of("vocabx", "test.vllm").write_text(json.dumps(counts | {"key": key("vocabx")}, indent=1) + "\n")


def path_of(side, split):
    return RESULTS / "accuracy" / f"smolvlm-receipts-{side}.{split}.json"


def finish(side, models, split="test"):
    from transformers import AutoTokenizer

    path = path_of(side, split)
    if path.exists() and json.loads(path.read_text())["key"] == key(side):
        return
    folder, examples = trained(side, models), receipts(split)
    written = list(answers(folder, examples, models))
    folder.with_name(f"{folder.name}.{split}.answers.json").write_text(json.dumps(written, indent=1))
    result = summary("receipts", examples, written, AutoTokenizer.from_pretrained(MODEL), [])
    path.write_text(json.dumps({**result, "key": key(side)}, indent=1) + "\n")


if __name__ == "__main__":
    for models in sys.argv[1:]:
        finish("control", models)
        finish("vocabx", models)
        if "VOCABX_VLLM_PYTHON" in os.environ:
            compare_with_vllm(models)
    pair = [json.loads(path_of(side, "test").read_text()) for side in ("control", "vocabx")]
    print_table(HEADER, comparison([pair]))
    print(path_of("vocabx", "test.vllm").read_text())
