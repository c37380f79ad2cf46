"""A model that reads images, through the callback and the commands."""

import json
import random
import runpy
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import toys
from datasets import Dataset
from peft import LoraConfig
from PIL import Image
from trainers import config, sft
from transformers import AutoModelForImageTextToText, AutoProcessor, Gemma3Config, Gemma3Processor, set_seed

from vocabx_hf import VocabXCallback
from vocabx_hf.corpus.rendering.render import Renderer
from vocabx_hf.measure.generation import complete
from vocabx_hf.publish.verify import assert_valid
from vocabx_hf.tokenizer.loading import stored_report
from vocabx_hf.training.labels import Labeller

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ '<start_of_image>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
N_IMAGE_TOKENS = 4


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    import transformers

    folder, tokenizer = tmp_path_factory.mktemp("vision"), toys.tokenizer("gemma", TEMPLATE)
    names = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    tokenizer.add_special_tokens({"additional_special_tokens": list(names.values())})
    tokenizer.save_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, extra_special_tokens=names)
    images = transformers.Gemma3ImageProcessor(size={"height": 28, "width": 28})
    Gemma3Processor(images, tokenizer, chat_template=TEMPLATE, image_seq_length=N_IMAGE_TOKENS).save_pretrained(folder)

    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    ids = {f"{name}_index": tokenizer.convert_tokens_to_ids(token) for name, token in names.items()}
    both = Gemma3Config(
        text_config=toys.settings(tokenizer, initializer_range=0.1),
        initializer_range=0.1,
        vision_config={**vision, "image_size": 28, "patch_size": 14},
        mm_tokens_per_image=N_IMAGE_TOKENS,
        **ids,
    )
    set_seed(0)
    model = AutoModelForImageTextToText.from_config(both)
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight)
    model.save_pretrained(folder)
    return folder


def example(i):
    """(image, answer). All have one prompt, so only the image tells them apart."""
    colour = (255, i, 0) if i % 2 else (0, i, 255)
    return Image.new("RGB", (28, 28), colour), json.dumps({"main_colour": ("blue", "red")[i % 2], "is_plain": True})


def assert_sees(folder):
    assert_valid(folder)
    processor, model = AutoProcessor.from_pretrained(folder), AutoModelForImageTextToText.from_pretrained(folder)
    inputs = [processor(text="<start_of_image>Which?", images=[example(i)[0]], return_tensors="pt") for i in range(2)]
    assert not torch.allclose(*(model(**each).logits[0, -1] for each in inputs), atol=1e-4)
    card = (folder / "README.md").read_text()
    assert "image-text-to-text" in card and "AutoProcessor.from_pretrained" in card
    assert (
        stored_report(str(folder)).tokens["fields"]["user"]["after"]
        > N_IMAGE_TOKENS * stored_report(str(folder)).tokens["requests"]
    )


@pytest.mark.parametrize("lora", [None, LoraConfig(target_modules=["q_proj"])], ids=["full", "LoRA"])
def test_the_callback_trains_the_new_rows_at_their_own_rate_and_scores_with_the_images(lora, base, tmp_path):
    rows = [
        {
            "images": [image],
            "prompt": [{"role": "user", "content": "Which?"}],
            "completion": [{"role": "assistant", "content": answer}],
        }
        for image, answer in map(example, range(32))
    ]
    callback, args = VocabXCallback(), config(tmp_path, learning_rate=1e-6, max_length=None)
    trainer = sft(
        str(base),
        None,
        rows[:30],
        args,
        callbacks=[callback],
        eval_dataset=Dataset.from_list(rows[30:]),
        peft_config=lora,
    )
    (macro,) = trainer.processing_class.tokenizer.encode('{"main_colour": "')
    before = trainer.model.get_input_embeddings()(torch.tensor([macro])).detach().clone()
    trainer.train()
    moved = (trainer.model.get_input_embeddings()(torch.tensor([macro])) - before).abs().max()
    assert moved > 100 * 1e-6 and callback.report.quality["data"] == "2 evaluation examples"
    assert_sees(tmp_path)


def test_a_part_of_an_answer_is_labelled_in_its_place_after_an_image(base):
    image, answer = example(1)
    (chat,) = toys.parsed([{"images": [image], **toys.chat("Which?", answer, None)}])
    labeller = Labeller(AutoProcessor.from_pretrained(base))
    whole, part = (labeller([replace(chat, learnt_spans=spans)])["labels"][0] for spans in ([], [(0, 1)]))
    first = int((whole >= 0).nonzero()[0])
    assert (part >= 0).nonzero().flatten().tolist() == [first]
    assert part[first] == whole[first]


def test_prompts_of_different_lengths_are_answered_together_as_they_are_alone(base):
    processor, model = AutoProcessor.from_pretrained(base), AutoModelForImageTextToText.from_pretrained(base)
    rows = [{"images": [example(i)[0]], **toys.chat("Which one? " * (1 + i), "That.", None)} for i in range(4)]
    questions = list(map(Renderer(processor.tokenizer).question, toys.parsed(rows)))
    alone = [answer for question in questions for answer in complete(model, processor, [question], 6)]
    assert complete(model, processor, questions, 6) == alone
    assert len({answer.text for answer in alone}) > 1


def test_prose_about_images_takes_two_stages(base, tmp_path):
    rng = random.Random(0)
    captions = [" ".join("".join(rng.choices("aeioubdklmnrst", k=4)) for _ in range(6)) for _ in range(24)]
    rows = [
        {
            "images": [example(i)[0]],
            "prompt": [{"role": "user", "content": "Which?"}],
            "completion": [{"role": "assistant", "content": f"It is a {captions[i]}."}],
        }
        for i in range(24)
    ]
    sft(
        str(base), None, rows, config(tmp_path / "out", max_length=None), callbacks=[VocabXCallback(own_answers=True)]
    ).train()
    assert_sees(tmp_path / "out")
    assert stored_report(str(tmp_path / "out")).evaluation
    assert (tmp_path / "out-vocabx" / "own_answers.jsonl").read_text()


def test_the_commands_use_the_images_or_refuse(base, base_folder, vocabx, tmp_path, bench_in_process):
    rows = []
    for i, (image, answer) in enumerate(map(example, range(40))):
        image.save(tmp_path / f"{i}.png")
        parts = [{"type": "image_url", "image_url": {"url": f"{i}.png"}}, {"type": "text", "text": "Which?"}]
        rows.append({"messages": [{"role": "user", "content": parts}, {"role": "assistant", "content": answer}]})
    data, out = toys.write_examples(tmp_path / "d.jsonl", rows), tmp_path / "out"
    flags = ("--model", base, "--data", data, "-o", out)
    code, output, _ = vocabx("adapt", *flags, "--control", "--epochs", 12, "--learning-rate", 0.01, "--json")
    (exact, *_) = json.loads(output)["evaluation"]["metrics"]
    assert (code, exact["adapted"], exact["examples"]) == (0, 100, 4)
    assert_sees(out)

    assert "0.png" in vocabx("analyze", "--model", base_folder, "--data", data)[2]
    sizes = ("--batch-size", 2, "--requests", 4, "--repeats", 1, "--max-tokens", 12)
    (timed,) = json.loads(vocabx("bench", "--control", base, "--adapted", out, "--data", data, *sizes, "--json")[1])
    assert timed["adapted"]["quality"]["exact_match"] == 1
    code, _, error = vocabx("export", out, "--format", "gguf", "-o", tmp_path / "blind.gguf")
    assert (code, "trained to read images" in error, (tmp_path / "blind.gguf").exists()) == (2, True, False)
    assert "gguf" not in (out / "README.md").read_text()


@pytest.mark.parametrize("is_adapter", [False, True])
def test_a_teacher_is_shown_the_images_of_its_prompts(vocabx, base, tmp_path, is_adapter):
    rows, asked = [], []
    for i in range(40):
        image, answer = example(i)
        image.save(tmp_path / f"{i}.png")
        prompt = [{"role": "user", "content": "Which?"}]
        rows.append({"prompt": prompt, "completion": [{"role": "assistant", "content": answer}], "images": [image]})
        parts = [{"type": "image_url", "image_url": {"url": f"{i}.png"}}, {"type": "text", "text": "Which?"}]
        asked.append({"messages": [{"role": "user", "content": parts}]})
    lora = LoraConfig(r=16, target_modules="all-linear", modules_to_save=["lm_head"]) if is_adapter else None
    args = config(tmp_path / "run", max_steps=80, learning_rate=0.01, max_length=None)
    trainer = sft(str(base), AutoProcessor.from_pretrained(base), Dataset.from_list(rows), args, peft_config=lora)
    trainer.train()
    trainer.save_model(tmp_path / "teacher")

    logs, out = toys.write_examples(tmp_path / "logs.jsonl", asked), tmp_path / "out"
    flags = ("distill", "--model", tmp_path / "teacher", "--data", logs, "-o", out, "--max-new-tokens", 60)
    assert "Leave out --backend vllm" in vocabx(*flags, "--backend", "vllm")[2]
    vocabx(*flags, "--epochs", 12, "--learning-rate", 0.01)
    assert_sees(out)
    model, processor = AutoModelForImageTextToText.from_pretrained(out), AutoProcessor.from_pretrained(out)
    turn = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Which?"}]}]
    for image, answer in map(example, (50, 51)):
        text = processor.apply_chat_template(turn, add_generation_prompt=True)
        ids = model.generate(**processor(text=text, images=[image], return_tensors="pt"), max_new_tokens=8)
        assert answer in processor.decode(ids[0])


def test_the_receipts_example_leaves_a_sound_folder(base, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["receipts.py", str(base), str(tmp_path), "20"])
    runpy.run_path(Path(__file__).parents[2] / "examples" / "receipts.py", run_name="__main__")
    assert_sees(tmp_path)
