"""Qwen's models that read images. Their positions come from the image's grid, and their processor holds ids."""

import json
import random

import pytest
import torch
import toys
import transformers
from peft import LoraConfig
from PIL import Image
from trainers import config, sft
from transformers import AutoConfig, AutoModelForImageTextToText, ProcessorMixin, set_seed

from vocabx_hf import VocabXCallback
from vocabx_hf.corpus.rendering.render import Renderer
from vocabx_hf.measure.generation import complete, generate, generate_from_inputs, left_padded
from vocabx_hf.publish.verify import assert_valid

TOKENS = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start", "vision_end": "vision_end"}
IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
).replace("IMAGE", IMAGE)


class WithoutVideo(transformers.Qwen3VLProcessor):
    """Qwen's processor less its part for video, which needs torchvision."""

    def __init__(self, image_processor=None, tokenizer=None, chat_template=None):
        for name, token in TOKENS.items():
            setattr(self, f"{name}_token", f"<|{token}|>")
            setattr(self, f"{name}_token_id", tokenizer.convert_tokens_to_ids(f"<|{token}|>"))
        ProcessorMixin.__init__(self, image_processor, tokenizer, chat_template=chat_template)


def make_processor():
    tokenizer = toys.tokenizer(template=TEMPLATE)
    tokenizer.add_special_tokens({"additional_special_tokens": [f"<|{token}|>" for token in TOKENS.values()]})
    images = transformers.Qwen2VLImageProcessor(patch_size=4, min_pixels=64, max_pixels=1024)
    return WithoutVideo(images, tokenizer, TEMPLATE)


def make_model(model_type, processor):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3], "partial_rotary_factor": 1.0}
    text = toys.settings(processor.tokenizer, rope_parameters=rope)
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    vision |= {"patch_size": 4, "num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
    if model_type == "qwen3_5":
        text |= {"layer_types": ["full_attention"], "mtp_num_hidden_layers": 1}
    ids = {f"{name}_token_id": getattr(processor, f"{name}_token_id") for name in TOKENS}
    set_seed(0)
    both = AutoConfig.for_model(model_type, text_config=text, vision_config=vision, **ids)
    return AutoModelForImageTextToText.from_config(both)


def image(i):
    """Of several sizes, so that the rows of a batch have different numbers of image tokens."""
    return Image.new("RGB", (16, 8 + 8 * (i % 3)), (255, i, 0) if i % 2 else (0, i, 255))


def row(i):
    answer = json.dumps({"main_colour": ("blue", "red")[i % 2], "is_plain": True})
    return {
        "images": [image(i)],
        "prompt": [{"role": "user", "content": "Which?"}],
        "completion": [{"role": "assistant", "content": answer}],
    }


@pytest.mark.parametrize("with_lora", [False, True], ids=["full", "LoRA"])
@pytest.mark.parametrize("model_type", ["qwen3_vl", "qwen3_5"])
def test_the_new_rows_train_at_their_own_rate_and_the_export_sees_the_image(model_type, with_lora, tmp_path):
    processor = make_processor()
    model, old_id = make_model(model_type, processor), processor.image_token_id
    trainer = sft(
        model,
        processor,
        list(map(row, range(32))),
        config(tmp_path, learning_rate=1e-6, max_length=None),
        callbacks=[VocabXCallback()],
        peft_config=LoraConfig(target_modules=["q_proj"]) if with_lora else None,
    )
    (macro,) = processor.tokenizer.encode('{"main_colour": "')
    before = trainer.model.get_input_embeddings()(torch.tensor([macro])).detach().clone()
    trainer.train()
    assert_valid(tmp_path)

    saved = AutoModelForImageTextToText.from_pretrained(tmp_path)
    assert (saved.get_input_embeddings()(torch.tensor([macro])) - before).abs().max() > 100 * 1e-6
    assert saved.config.image_token_id == processor.image_token_id != old_id
    assert not getattr(saved.config.text_config, "mtp_num_hidden_layers", 0)
    inputs = [processor(text=f"{IMAGE}Which?", images=[image(i)], return_tensors="pt") for i in (0, 3)]
    assert not torch.allclose(*(saved(**each).logits[0, -1] for each in inputs), atol=1e-4)


@pytest.mark.parametrize("model_type", ["qwen3_vl", "qwen3_5"])
def test_prompts_with_images_are_answered_in_batches_as_they_are_alone(model_type):
    processor = make_processor()
    model, n_rows = make_model(model_type, processor), []
    for weights in model.parameters():
        torch.nn.init.normal_(weights, std=0.5)
    turns = toys.parsed([*map(row, range(10)), toys.chat("And without one?", "None.", None)])
    questions = list(map(Renderer(processor.tokenizer).question, turns))
    alone = [answer for question in questions for answer in complete(model, processor, [question], 6)]
    model.get_output_embeddings().register_forward_pre_hook(lambda _, given: n_rows.append(len(given[0])))
    assert complete(model, processor, questions, 6) == alone
    assert len({answer.text for answer in alone}) > 3
    assert set(n_rows) == {8, 2, 1}


@pytest.mark.parametrize("n_shared", [0, 20])
def test_prompts_without_images_are_answered_in_a_batch_whose_rows_change(n_shared):
    pytest.importorskip("transformers", minversion="5.2")
    rng, model = random.Random(0), make_model("qwen3_vl", make_processor())
    for weights in model.parameters():
        torch.nn.init.normal_(weights, std=0.5)
    prefix, stops = rng.choices(range(1400), k=n_shared), list(range(0, 1500, 9))
    prompts = [prefix + rng.choices(range(1400), k=rng.randint(1, 4)) for _ in range(24)]
    model.model.rope_deltas = torch.tensor([[-3]])  # As an answer about an image leaves it.
    answers = generate(model, prompts, stops, 20)
    assert answers == generate_from_inputs(model, left_padded(prompts, 0), stops, 20)
    assert len(set(map(len, answers))) > 2
