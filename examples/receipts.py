"""Read receipts into JSON, with a model that reads images. Usage: python receipts.py MODEL OUTPUT_DIR [N_EXAMPLES]

The receipts are drawn here. HuggingFaceTB/SmolVLM-256M-Instruct is a model of the kind.
"""

import json
import random
import sys

import torch
from datasets import Dataset
from PIL import Image, ImageDraw, ImageFont
from transformers import AutoModelForImageTextToText, AutoProcessor
from trl import SFTConfig, SFTTrainer

from vocabx_hf import VocabXCallback

SHOPS = ("Corner Bakery", "Green Grocer", "Hill Street Cafe", "Harbour Market")
GOODS = ("bread", "apples", "coffee", "milk", "cheese", "tea", "rice", "soap")


def example(generator):
    names = generator.sample(GOODS, generator.randint(1, 3))
    items = [{"name": name, "price": f"{generator.uniform(1, 9):.2f}"} for name in names]
    receipt = {
        "shop": generator.choice(SHOPS),
        "items": items,
        "total": f"{sum(float(item['price']) for item in items):.2f}",
        "payment": generator.choice(("cash", "card")),
    }
    lines = [receipt["shop"], "", *(f"{item['name']}   {item['price']}" for item in items), ""]
    lines += [f"TOTAL   {receipt['total']}", f"Paid by {receipt['payment']}"]
    image = Image.new("RGB", (384, 384), "white")
    corner = generator.randint(10, 60), generator.randint(10, 60)
    ImageDraw.Draw(image).multiline_text(corner, "\n".join(lines), "black", ImageFont.load_default(28))
    return {
        "images": [image],
        "prompt": [{"role": "user", "content": "Read this receipt."}],
        "completion": [{"role": "assistant", "content": json.dumps(receipt)}],
    }


def load(name):
    model = AutoModelForImageTextToText.from_pretrained(name, dtype="float32")
    # The image encoder reads print already. Frozen, it needs no backward pass.
    for path, weight in model.named_parameters():
        weight.requires_grad = "vision" not in path
    # One tile holds a small receipt. SmolVLM would otherwise scale it up, and cut it into 17.
    return model, AutoProcessor.from_pretrained(name, do_image_splitting=False)


if __name__ == "__main__":
    name, output, *given = sys.argv[1:]
    n_examples = int(given[0]) if given else 400
    generator, gpu = random.Random(0), torch.cuda.is_available()
    model, processor = load(name)
    SFTTrainer(
        model=model,
        processing_class=processor,
        train_dataset=Dataset.from_list([example(generator) for _ in range(n_examples)]),
        eval_dataset=Dataset.from_list([example(generator) for _ in range(n_examples // 10)]),
        # A limit on the length could cut an image's tokens.
        args=SFTConfig(output, num_train_epochs=1, learning_rate=3e-4, max_length=None, bf16=gpu, use_cpu=not gpu),
        callbacks=[VocabXCallback()],  # The added line.
    ).train()
