"""Small stand-ins for real tokenizers, models and data, made here so that most tests need no download."""

import argparse
import copy
import functools
import inspect
import json
import random

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast, set_seed

from vocabx_hf.corpus.documents import Document, DocumentStore
from vocabx_hf.corpus.examples.shapes import parse_example
from vocabx_hf.protection.answer_formats import AnswerScanner
from vocabx_hf.protection.keys import Protections
from vocabx_hf.vocabulary.lattice.marks import SpanTagger

STYLES = ("qwen", "llama", "smol", "gemma")
AWKWARD = ("avaliação", "đường", "{'k': 'v'} , x . y", "☀ 中文 🙂", "\x00", "a\r\nb", "<0x41>")
NEW_WORD = "zorblaxity"

TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{% for tool in tools %}{{ tool | tojson }}\n{% endfor %}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}{% generation %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}<|im_end|>{% endgeneration %}"
    "{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPECIALS = ["<pad>", "<s>", "<|im_start|>", "<|im_end|>"]
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
WORDS_WITH_MARKS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def prose():
    """Real text to learn from: paragraphs of a standard library module."""
    return inspect.getsource(argparse).split("\n\n")


@functools.cache
def _backend(style):
    if style == "gemma":
        return _sentencepiece()
    tokenizer = Tokenizer(models.BPE(ignore_merges=style == "llama"))
    if style == "smol":
        steps = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    else:
        words = WORDS_WITH_MARKS if style == "qwen3.5" else WORDS
        pattern = Regex(words.replace("DIGITS", "{1,3}" if style == "llama" else ""))
        steps = [pre_tokenizers.Split(pattern, "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    if style == "qwen":
        tokenizer.normalizer = normalizers.NFC()
    # Like SmolLM2's, this one lacks some bytes.
    alphabet = [c for c in pre_tokenizers.ByteLevel.alphabet() if style != "smol" or c not in "ĄĝÀÁ"]
    tokenizer.train_from_iterator(
        prose(), trainers.BpeTrainer(vocab_size=1500, initial_alphabet=alphabet, show_progress=False)
    )
    tokenizer.add_special_tokens(SPECIALS)
    if style == "llama":
        bos = [("<s>", tokenizer.token_to_id("<s>"))]
        tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=bos)
    return tokenizer


def _sentencepiece():
    learner = Tokenizer(models.BPE())
    learner.normalizer = normalizers.Replace(" ", "▁")
    learner.pre_tokenizer = pre_tokenizers.Split(Regex(r"▁*\p{L}+|\n|\p{N}|▁*[^▁\p{L}\p{N}\n]+|▁+"), "isolated")
    first = [*SPECIALS, *(f"<0x{byte:02X}>" for byte in range(256)), "\n\n"]
    learner.train_from_iterator(
        prose(), trainers.BpeTrainer(vocab_size=1500, special_tokens=first, show_progress=False)
    )
    model = json.loads(learner.to_str())["model"]
    tokenizer = Tokenizer(models.BPE(model["vocab"], list(map(tuple, model["merges"])), byte_fallback=True))
    tokenizer.normalizer = learner.normalizer
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.add_special_tokens(SPECIALS)
    tokenizer.add_tokens(["\n", "\n\n"])
    return tokenizer


def tokenizer(style="qwen", template=TEMPLATE):
    return PreTrainedTokenizerFast(
        tokenizer_object=copy.deepcopy(_backend(style)),
        eos_token="<|im_end|>",
        bos_token="<s>",
        pad_token="<pad>",
        chat_template=template,
        model_input_names=["input_ids", "attention_mask"],
    )


def settings(tokenizer, **changes):
    return {
        "vocab_size": len(tokenizer),
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "tie_word_embeddings": True,
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": tokenizer.pad_token_id,
        **changes,
    }


def model(tokenizer, model_type="llama", **changes):
    set_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings(tokenizer, **changes))).eval()


def chat(question, answer, system="Sort the customer's request into a ticket."):
    turns = (("system", system), ("user", question), ("assistant", answer))
    return {"messages": [{"role": role, "content": content} for role, content in turns if content]}


def tickets(n_rows=120, seed=0):
    """Chats whose answers hold structure, two decisions, a copy and free text."""
    generator = random.Random(seed)
    rows = []
    for _ in range(n_rows):
        name = " ".join("".join(generator.choices("aeioubdklmnrst", k=5)).title() for _ in range(2))
        words = generator.choices(["parser", "value", "option", "string", "help", "action", "file", "list"], k=6)
        answer = {
            "queue": generator.choice(["BillingDispute", "TechnicalSupport", "lost and found"]),
            "priority": generator.choice([40, 120, 160]),
            "customer": name,
            "note": f"The customer would like us to look into the {' '.join(words)}.",
        }
        rows.append(chat(f"Good morning, my name is {name} and I need help with the {words[0]}.", json.dumps(answer)))
    return rows


def completions(rows, plain=False):
    if plain:
        return [
            {"prompt": r["messages"][-2]["content"], "completion": " " + r["messages"][-1]["content"]} for r in rows
        ]
    return [{"prompt": row["messages"][:-1], "completion": row["messages"][-1:]} for row in rows]


def texts(rows):
    return [" ".join(message["content"] for message in row["messages"]) for row in rows]


def marker(base):
    return SpanTagger(Protections(AnswerScanner(base.added_pattern)), True, False, False)


def store(texts):
    return DocumentStore.of(Document((("text", text),)) for text in texts)


def write_examples(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def parsed(rows):
    return list(map(parse_example, rows))


def rows_of(examples):
    return [example.to_row() for example in examples]


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
