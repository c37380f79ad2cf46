"""Customers who come back again and again are in no file of the output, whatever their script or the data's shape."""

import json
import random
import unicodedata

import pytest
import toys

from vocabx_hf import VocabXTokenizerTrainer
from vocabx_hf.publish.rendering import write_report
from vocabx_hf.tokenizer.loading import load_tokenizer

# By script: the letters of a name, an ending that inflects it, a request and a reply.
SCRIPTS = {
    "Latin": ("aeiöüébdklmnrst", "s", "This is {}, and my parcel is late.", "We have sent it again to {} today."),
    "Cyrillic": ("абвгдежиклмнопр", "у", "Это {}, моя посылка задержалась.", "Мы снова отправили её {} сегодня."),
    "Greek": ("αβγδεζηικλμνπρτ", "ου", "Είμαι {} και το δέμα άργησε.", "Το στείλαμε ξανά στον {} σήμερα."),
    "Arabic": ("بتثجحخدذزشصضطظغ", "ين", "أنا {} والطرد متأخر.", "أرسلناه مرة أخرى إلى {} اليوم."),
    "Devanagari": ("कखगघचछझटठडढणथधफ", "ने", "मैं {} हूँ और पार्सल देर से है।", "हमने आज {} को फिर भेजा है।"),
    "Han": ("赵钱孙李周吴郑王冯陈褚卫蒋沈韩杨朱秦尤许", "", "我是{}，包裹迟到了。", "我们今天已经给{}重新寄出了。"),
}  # fmt: skip


def turns(names, *texts):
    return [dict(zip(names, each, strict=True)) for each in zip(("user", "assistant"), texts, strict=True)]


def call(question, answer):
    function = {"name": "reply", "arguments": {"text": answer}}
    calling = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": function}]}
    return {"messages": [{"role": "user", "content": question}, calling]}


SHAPES = {
    "messages": toys.chat,
    "a system prompt": lambda question, answer: toys.chat("Any news?", answer, question),
    "no mention in the prompt": lambda _, answer: toys.chat("Any news?", answer),
    "escaped JSON": lambda question, answer: toys.chat(question, json.dumps({"reply": answer})),
    "a tool call": call,
    "two columns": lambda question, answer: {"prompt": f"{question}\n", "completion": answer},
    "Alpaca": lambda question, answer: {"instruction": "Reply.", "input": question, "output": answer},
    "ShareGPT": lambda *texts: {"conversations": turns(("from", "value"), *texts)},
    "preferences": lambda question, answer: {"prompt": f"{question}\n", "chosen": answer, "rejected": "No."},
    "Gemini": lambda question, answer: {
        "contents": [{"role": "user", "parts": [{"text": question}]}, {"role": "model", "parts": [{"text": answer}]}]
    },
    "a marker": lambda question, answer: {"text": f"### Request:\n{question}\n\n### Response:\n{answer}"},
    "a rendered chat": lambda question, answer: {
        "text": f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n{answer}<|im_end|>\n"
    },
    "plain text": lambda question, answer: {"text": f"{question} {answer}"},
}


def folded(text):
    return "".join(each for each in unicodedata.normalize("NFKD", text.casefold()) if not unicodedata.combining(each))


def planted(seed):
    """(1,000 pairs of a request and a reply, the customers who are in 10 to 50 of them)."""
    rng, pairs, regulars = random.Random(seed), [], []

    def visit(script, n_times):
        letters, ending, request, reply = SCRIPTS[script]
        name = "".join(rng.sample(letters, 3 if script == "Han" else 7)).title()
        written = rng.choice([name, name + ending, name.upper()])
        pairs.extend((f"{len(pairs)}-{i} {request.format(name)}", reply.format(written)) for i in range(n_times))
        return name

    for script in SCRIPTS:
        regulars += [visit(script, n_times) for n_times in (10, rng.randint(11, 49), 50)]
    while len(pairs) < 1000:
        visit(rng.choice(list(SCRIPTS)), 1)
    return rng.sample(pairs, 1000), regulars


@pytest.mark.parametrize(("seed", "shape"), list(enumerate(SHAPES)))
def test_no_regular_customer_is_in_any_file_and_the_tasks_own_words_still_fuse(seed, shape, tmp_path):
    pairs, regulars = planted(seed)
    trainer = VocabXTokenizerTrainer(toys.tokenizer())
    trainer.train_from_iterator([SHAPES[shape](*pair) for pair in pairs]).save_pretrained(tmp_path)
    write_report(trainer.report, tmp_path)

    new = load_tokenizer(str(tmp_path))
    tokens = "\n".join(new.decode([i]) for i in range(len(new)))
    shown = folded("\n".join([tokens, *(data.decode(errors="replace") for data in toys.contents(tmp_path).values())]))
    for name in regulars:
        # Five letters, or three characters, are enough to know a customer by.
        for part in (name[:5], name[-5:], name.upper()[:5]):
            escapes = json.dumps(part)[1:-1]
            assert not any(folded(form) in shown for form in (part, escapes, json.dumps(escapes)[1:-1])), name
    assert ("arguments" if shape == "a tool call" else "sent it again") in tokens
