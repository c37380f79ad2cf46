"""Where the answers are, in every chat template that TRL ships, and what is refused because a template drops it."""

import json
import re
from datetime import datetime
from pathlib import Path

import pytest
import toys
import trl
from tokenizers import AddedToken, Tokenizer
from transformers import AutoTokenizer
from transformers.utils import chat_template_utils

from vocabx_hf import VocabXError, VocabXTokenizerTrainer
from vocabx_hf.corpus.examples.shapes import parse_example
from vocabx_hf.corpus.rendering.render import Renderer
from vocabx_hf.tokenizer.manifest import manifest_of
from vocabx_hf.training.labels import tokenize_examples

SHIPPED = {path.stem: path for path in sorted(Path(trl.__file__).with_name("chat_templates").glob("*.jinja"))}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "find_shelf",
            "description": "Locate a crate",
            "parameters": {"type": "object", "properties": {"crate": {"type": "string", "description": "Its code"}}},
        },
    }
]
CALL = {"id": "call00007", "type": "function", "function": {"name": "find_shelf", "arguments": {"crate": "K7"}}}
# How each family ends an answer in the middle of a chat, and at its end, read off the templates. `</s>` is EOS.
ENDINGS = {
    "cohere2": ["<|END_RESPONSE|><|END_OF_TURN_TOKEN|>"] * 2,
    "cohere": ["<|END_OF_TURN_TOKEN|>"] * 2,
    "deepseek": ["<｜end▁of▁sentence｜>"] * 2,
    "(diffusion_gemma|gemma4)": ["<turn|>"] * 2,
    "gemma": ["<end_of_turn>"] * 2,
    "glm.*training": ["<|user|>"] * 2,
    "glm": ["<|user|>", ""],
    "gptoss": ["<|end|>", "<|return|>"],
    "(idefics|smolvlm)": ["<end_of_utterance>"] * 2,
    "inkling": ["<|end_message|><|content_model_end_sampling|>"] * 2,
    "laguna": ["</assistant>"] * 2,
    "llama3": ["<|eot_id|>"] * 2,
    "(llava|mistral)": ["</s>"] * 2,
    "muse": ["<|eot|>"] * 2,
    "olmo3(_think|_instruct(?!.*training))": ["<|im_end|>", "</s>"],
    "(phi3|phi4_mini)": ["<|end|>"] * 2,
    "(lfm2|nemotron|olmo3|phi4|qwen|smollm2)": ["<|im_end|>"] * 2,
}


# The templates that may write no call, or no result.
WITHOUT_TOOLS = (
    r"(cohere2?|deepseek_r1_distill(_v2)?|deepseekv3_v3|gemma3?|idefics[23]|lfm2(_v3)?|llama3(_1_v2)?|llava_next"
    r"|mistral(_v[23])?|olmo3_think(_v[23])?|phi3(_5)?|phi4(_mini(_reasoning)?)?|qwen2(_5_vl|_base)?|smollm2"
    r"|smollm3(_v2)?|smolvlm(_v2)?|tinyllama)(_training)?"
)


def chat(*contents):
    return [{"role": ("user", "assistant")[i % 2], "content": content} for i, content in enumerate(contents)]


def with_template(name):
    if name not in SHIPPED:
        pytest.skip(f"This release of TRL has no {name}.jinja")
    tokenizer = toys.tokenizer(template=SHIPPED[name].read_text(encoding="utf-8"))
    tokenizer.add_special_tokens({"eos_token": "</s>"})
    return tokenizer


def answers(renderer, example):
    return [text for role, text in renderer.render(parse_example(example)).parts if role == "assistant"]


def trained_on(example, tokenizer, max_length=4096):
    (labels,) = tokenize_examples([parse_example(example)], tokenizer, max_length)["labels"]
    return tokenizer.decode([label for label in labels if label != -100])


@pytest.fixture(scope="module")
def shared_tokenizer():
    tokenizer = toys.tokenizer()
    tokenizer.add_special_tokens({"eos_token": "</s>"})
    return tokenizer


@pytest.mark.parametrize("name", SHIPPED)
def test_the_answers_and_nothing_else_are_found_in_every_template(name, shared_tokenizer):
    shared_tokenizer.chat_template = SHIPPED[name].read_text(encoding="utf-8")
    renderer = Renderer(shared_tokenizer)
    endings = next((endings for family, endings in ENDINGS.items() if re.match(family, name)), None)
    # In the second chat, each message's words are also in the template's own, or in another message.
    for contents in (
        ["Ask 1?", "Reply 1.", "Ask 2?", "Reply 2.", "Ask 3?", "Reply 3."],
        ["s", "a", "user", "s", "a", "t"],
    ):
        found = answers(renderer, {"messages": chat(*contents)})
        assert len(found) == 3
        for number, answer in enumerate(found):
            ending = re.escape(endings[number == 2]) if endings else ".*"
            assert re.fullmatch(rf"(?s)(.*[>\n])? ?{contents[2 * number + 1]}\s*{ending}", answer)
            assert not re.search(r"Ask|assistant(?!>)|model\n", answer)

    messages = [*chat("Ask 1?"), {"role": "assistant", "content": "", "tool_calls": [CALL]}]
    messages += [{"role": "tool", "content": "Result 4", "tool_call_id": CALL["id"], "name": "find_shelf"}]
    messages += [{"role": "assistant", "content": "Reply 2."}, *chat("Ask 3?", "Reply 3.")]
    try:
        call, second, third = answers(renderer, {"messages": messages})
    except VocabXError as error:
        assert re.fullmatch(WITHOUT_TOOLS, name) and re.search("does not write|refuses this chat", str(error))
        return
    assert "K7" in call and "find_shelf" in call and call.endswith(tuple(renderer.endings))
    assert "Reply 2." in second and "Reply 3." in third
    assert not re.search("Ask|Result|tool_response>.", call + "\n" + second + "\n" + third)


@pytest.mark.parametrize(
    ("name", "ending"),
    [("gptoss", "<|call|>"), ("glm4moe", "<|observation|>"), ("llama3_1", "<|eot_id|>"), ("qwen3", "<|im_end|>")],
)
def test_a_call_is_trained_on_with_the_token_that_ends_it(name, ending):
    messages = [*chat("Ask?"), {"role": "assistant", "content": "", "tool_calls": [CALL]}]
    for rest in ([], [{"role": "tool", "content": "Result 4"}]):
        text = trained_on({"messages": messages + rest, "tools": TOOLS}, with_template(name))
        assert "K7" in text and text.endswith(ending)


def test_an_answer_that_the_template_leaves_open_is_trained_to_stop():
    text = trained_on({"messages": chat("Ask 1?", "One.", "Ask 2?", "Two.")}, with_template("glm4moe"))
    assert re.sub(r"\s|</?think>", "", text) == "One.<|user|>Two.<|user|>"


def test_turns_after_the_last_answer_do_not_change_how_it_is_trained():
    assert trained_on({"messages": chat("Ask?", "One.", "Thanks")}, with_template("gptoss")).endswith("One.<|return|>")


def test_a_template_without_special_tokens_has_its_answers_found():
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n\n{% endfor %}"
    template += "{{ 'assistant:' if add_generation_prompt }}"
    renderer = Renderer(toys.tokenizer(template=template))
    assert answers(renderer, {"messages": chat("a", "One.\n\nMore.", "b", "Two.")}) == [
        " One.\n\nMore.\n\n",
        " Two.\n\n",
    ]


CALLING = {"role": "assistant", "content": "", "tool_calls": [CALL]}
RESULT = {"role": "tool", "content": "Result 4"}


@pytest.mark.parametrize(
    ("name", "example", "message"),
    [
        *(
            (name, {"messages": [*chat("Ask?"), CALLING]}, "the tool call to 'find_shelf'")
            for name in ("gemma3", "llama3")
        ),
        ("gptoss", {"messages": [*chat("Ask?"), {**CALLING, "tool_calls": [CALL, CALL]}, RESULT]}, "the tool call"),
        (
            "llama3_1",
            {"messages": [*chat("Ask?"), {**CALLING, "content": "Let me look."}]},
            "words beside the tool call",
        ),
        ("gemma3", {"messages": chat("Ask?", "Reply."), "tools": TOOLS}, "`tools`"),
        (
            "phi3",
            {"messages": [*chat("Ask?"), {"role": "tool", "content": "user"}, *chat("?", "!")]},
            "message 2 .tool.",
        ),
    ],
)
def test_what_a_template_drops_is_refused(name, example, message):
    with pytest.raises(VocabXError, match=f"does not write .*{message}"):
        Renderer(with_template(name)).render(parse_example(example))


def test_reasoning_that_a_template_drops_by_design_is_no_error():
    thought = chat(
        "Ask 1?", "<think>\nFirst thought\n</think>\n\nOne.", "Ask 2?", "<think>\nLast thought\n</think>\n\nTwo."
    )
    renderer = Renderer(with_template("qwen3"))
    assert answers(renderer, {"messages": thought}) == ["One.<|im_end|>", f"{thought[-1]['content']}<|im_end|>"]
    assert not renderer.notices()
    messages = [*chat("Ask?"), {**CALLING, "content": "I should look."}, {"role": "tool", "content": "4"}]
    assert len(answers(Renderer(with_template("gptoss")), {"messages": [*messages, chat("", "Shelf 4.")[1]]})) == 2


def test_fields_of_messages_that_the_template_does_not_read_are_named():
    renderer = Renderer(with_template("llama3"))
    question, answer = chat("Ask?", "Reply.")
    answers(renderer, {"messages": [{**question, "name": "jo"}, {**answer, "reasoning_content": "Hmm", "score": 3}]})
    fields, reasoning = renderer.notices()
    assert "'name', 'score'" in fields and "reasoning" in reasoning


def test_arguments_reach_each_template_in_the_form_that_it_reads():
    as_text = {**CALL, "function": {"name": "find_shelf", "arguments": '{"crate": "K7"}'}}
    joining = toys.TEMPLATE.replace("call.function | tojson", "call.function.name + call.function.arguments")
    for tokenizer in (with_template("llama3_1"), toys.tokenizer(template=joining)):
        texts = {
            trained_on({"messages": [*chat("Ask?"), {**CALLING, "tool_calls": [call]}]}, tokenizer)
            for call in (CALL, as_text)
        }
        assert len(texts) == 1 and '{"crate": "K7"}' in texts.pop()


def test_a_template_with_its_own_notation_gets_the_arguments_as_an_object():
    assert 'crate:<|"|>K7' in trained_on({"messages": [*chat("Ask?"), CALLING]}, with_template("gemma4"))


def test_words_that_a_template_moves_past_a_calls_result_are_trained_on():
    messages = [*chat("Ask 1?"), {**CALLING, "content": "Found it."}, RESULT, *chat("Ask 2?", "Two.")]
    text = trained_on({"messages": messages}, with_template("gemma4"))
    assert "Found it.<turn|>" in text and "K7" in text and "Result" not in text and "Ask" not in text


def on_day(monkeypatch, *day):
    monkeypatch.setattr(chat_template_utils, "datetime", type("Clock", (), {"now": lambda: datetime(*day)}))


@pytest.mark.parametrize("name", ["llama3_2", "gptoss"])
def test_what_is_learnt_does_not_depend_on_the_day(name, monkeypatch):
    manifests, rows = [], toys.tickets(40)
    for day in ((2031, 1, 5), (2032, 8, 19)):
        on_day(monkeypatch, *day)
        manifests.append(manifest_of(VocabXTokenizerTrainer(with_template(name)).train_from_iterator(rows)))
    assert manifests[0] == manifests[1]
    renderer = Renderer(with_template(name))
    assert renderer.prints_date and not Renderer(with_template("llama3_1")).prints_date
    assert "2032" in renderer.question(parse_example(rows[0])).prompt
    fixed = renderer.render(parse_example(rows[0])).text
    on_day(monkeypatch, 2024, 10, 26)
    assert fixed == with_template(name).apply_chat_template(rows[0]["messages"], tokenize=False)


def test_added_tokens_keep_their_flags_and_an_ending_that_strips_is_still_trained_on(tmp_path):
    base = toys.tokenizer()
    flagged = {
        "eos_token": AddedToken("<|im_end|>", rstrip=True, special=True, normalized=False),
        "additional_special_tokens": [AddedToken("<|im_start|>", lstrip=True, special=True, normalized=False)],
    }
    base.add_special_tokens(flagged)
    base.add_tokens([AddedToken("<note>", rstrip=True, single_word=True)])
    new = VocabXTokenizerTrainer(base).train_from_iterator(toys.tickets(30))
    new.save_pretrained(tmp_path)

    def flags(backend):
        return {token["content"]: {**token, "id": 0} for token in json.loads(backend.to_str())["added_tokens"]}

    assert flags(base.backend_tokenizer)["<|im_end|>"]["rstrip"]
    loaded = AutoTokenizer.from_pretrained(tmp_path)
    for backend in (
        new.backend_tokenizer,
        loaded.backend_tokenizer,
        Tokenizer.from_file(str(tmp_path / "tokenizer.json")),
    ):
        assert flags(backend) == flags(base.backend_tokenizer)
    assert trained_on(toys.chat("Ask?", "Reply."), loaded).startswith("Reply.<|im_end|>")


def test_a_prefill_is_a_prefix_of_what_was_trained_only_if_it_ends_with_a_token():
    rows = toys.tickets()
    tokenizer = VocabXTokenizerTrainer(toys.tokenizer()).train_from_iterator(rows)
    prompt, _, answer, _ = Renderer(tokenizer).question(parse_example(rows[0]))
    prompt_ids, whole = tokenizer.encode(prompt), tokenizer.encode(prompt + answer)
    assert whole[: len(prompt_ids)] == prompt_ids
    assert tokenizer.encode(prompt + '{"')[len(prompt_ids)] != whole[len(prompt_ids)]
    first_token = tokenizer.decode(whole[len(prompt_ids)])
    assert first_token.startswith('{"queue"')
    assert tokenizer.encode(prompt + first_token) == whole[: len(prompt_ids) + 1]
