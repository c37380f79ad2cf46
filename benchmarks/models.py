"""The base models, and how a prompt is written for them."""

from typing import NamedTuple


class BaseModel(NamedTuple):
    title: str
    location: str
    needs_float32: bool = False


MODELS = {
    # Its attention scores are too large for bfloat16.
    "pythia": BaseModel("Pythia-70m", "EleutherAI/pythia-70m", needs_float32=True),
    "smollm2": BaseModel("SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"),
    "smollm2_360m": BaseModel("SmolLM2-360M", "HuggingFaceTB/SmolLM2-360M-Instruct"),
    "smollm2_1.7b": BaseModel("SmolLM2-1.7B", "HuggingFaceTB/SmolLM2-1.7B-Instruct"),
}
# For the models that come without one.
CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}:\n{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)
# SmolLM2's own template has no tools. This one writes calls as vLLM's `hermes` parser reads them.
TOOL_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content or '' }}"
    "{% if loop.first and tools %}{% for tool in tools %}{{ '\n' + tool.function | tojson }}{% endfor %}{% endif %}"
    "{% for call in message.tool_calls or [] %}"
    """<tool_call>\n{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}\n"""
    "</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def base_tokenizer(model, task):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODELS[model].location)
    if task == "tool_calls":
        tokenizer.chat_template = TOOL_TEMPLATE
    elif not tokenizer.chat_template:
        tokenizer.chat_template = CHAT_TEMPLATE
    return tokenizer


def prompt_text(tokenizer, example):
    tools = example.get("tools")
    return tokenizer.apply_chat_template(example["prompt"], tools=tools, add_generation_prompt=True, tokenize=False)


def device():
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"


def fastest_dtype():
    """A CPU without the instructions runs bfloat16 four times slower than float32."""
    import torch

    if torch.cuda.is_available():
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        has_bfloat16 = torch.cpu._is_avx512_bf16_supported()
    return "bfloat16" if has_bfloat16 else "float32"


def compute_dtype(model):
    return "float32" if MODELS[model].needs_float32 else fastest_dtype()
