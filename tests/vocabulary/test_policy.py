"""Each admission rule has a switch, and the guarantees have none."""

import html
import json
import random
import re

import pytest
import real
import toys

from vocabx_hf import VocabXError, VocabXTokenizerTrainer
from vocabx_hf.publish.rendering import write_report
from vocabx_hf.publish.verify import assert_valid
from vocabx_hf.report import saving
from vocabx_hf.tokenizer.checks import split_text
from vocabx_hf.vocabulary.methods.vocabx.policy import RULES

NAMES = ("Margarethe Olofsdotter", "Bartholomew Quigley", "Anastasia Vukovic")


def learn(rows, base=None, **options):
    trainer = VocabXTokenizerTrainer(base or toys.tokenizer(), **options)
    return trainer.train_from_iterator(rows), trainer.report


def new_texts(rows, **options):
    """Prompts are learnt from too, so that it is the rules which keep their text out."""
    return "\0".join(token.text for token in learn(rows, **{"learn_prompts": True, **options})[1].new_tokens)


# rule: (example number -> prompt and answer, the text that only the rule keeps out of every token)
CASES = {
    "copied_values": (lambda i: (f"{i} at 9:{15 * (i % 4)}", f"Part w{i}w comes at 9:{15 * (i % 4)} v{i}v"), "9:"),
    "varying_prompts": (
        lambda i: (f"{i} " + ("on the waterfront", "near the old market")[i % 2], "Fine."),
        "waterfront",
    ),
    "numbers": (lambda i: (f"Sum x{i}x", f"So part w{i}w is 24 hours and v{i}v"), "24"),
}


@pytest.mark.parametrize("name", CASES)
def test_a_rule_keeps_out_what_it_names_until_it_is_switched_off(name):
    write, text = CASES[name]
    rows = [toys.chat(*write(i)) for i in range(120)]
    others = [rule.name for rule in RULES if rule.name != name]
    assert text not in new_texts(rows, disabled_rules=others)
    assert text in new_texts(rows, disabled_rules=[*others, name])


@pytest.mark.parametrize("style", toys.STYLES)
@pytest.mark.parametrize("separators", [(", ", ": "), (",", ":")])
@pytest.mark.parametrize("disabled", [[], ["opening_quotes"]])
def test_the_syntax_before_a_free_string_is_one_token_that_holds_none_of_its_text(style, separators, disabled):
    def answer(i):
        rng = random.Random(i)
        words = " ".join("".join(rng.choices("aeioubdklmnrst", k=4)) for _ in range(12))
        return json.dumps({"the_full_reasoning": f"The file says that {words} here."}, separators=separators)

    rows = [toys.chat(f"Say {i}", answer(i)) for i in range(120)]
    tokenizer, _ = learn(rows, toys.tokenizer(style), disabled_rules=disabled)
    syntax, *_ = answer(500).partition("The file")
    assert split_text(tokenizer, answer(500))[0].lstrip() == syntax + "The file says that" * len(disabled)


@pytest.mark.parametrize(("n_words", "is_fused"), [(2, True), (40, False)])
def test_a_phrase_that_saves_little_gets_a_token_only_where_answers_are_short(n_words, is_fused):
    generator = random.Random(0)

    def answer(i):
        words = ["".join(generator.choices("aeioubdklmnrst", k=4)) for _ in range(n_words)]
        if i < 16:
            words.insert(1, "of the")
        return " ".join(words)

    assert (" of the" in new_texts([toys.chat(f"Say {i}", answer(i)) for i in range(120)])) == is_fused


@pytest.mark.parametrize("style", toys.STYLES)
def test_a_macro_takes_the_space_before_a_number_whose_tokens_lack_it(style):
    base = toys.tokenizer(style)
    rows = [toys.chat(f"Bus {100 + 7 * i}?", f"There is a bus that leaves at {100 + 7 * i}.") for i in range(120)]
    tokenizer, _ = learn(rows, base)
    opening, *rest = split_text(tokenizer, "There is a bus that leaves at 905.")
    assert opening == "There is a bus that leaves at "
    assert rest == split_text(base, "at 905.")[-len(rest) :]


def test_an_unknown_rule_is_named():
    with pytest.raises(VocabXError, match="Did you mean 'numbers'"):
        VocabXTokenizerTrainer(toys.tokenizer(), disabled_rules=["number"])


def test_a_baseline_has_no_rule_to_disable():
    with pytest.raises(VocabXError, match="no admission rules"):
        VocabXTokenizerTrainer(toys.tokenizer(), method="mwt", disabled_rules=["numbers"])


@pytest.mark.parametrize(
    "write",
    [
        lambda i, name: toys.chat(f"{i}: I am {name}.", f"Dear {name}, we are sorry to hear of case {i}."),
        lambda i, name: toys.chat(f"{i}: i am {name.lower()}", f"Dear {name}, we are sorry to hear of case {i}."),
        lambda i, name: toys.chat(f"Help {i}", f"Dear {name}, we are sorry about {i}.", system=f"Customer: {name}"),
        lambda i, name: toys.chat(f"{i}: I am {name}.", json.dumps({"customer": name, "is_new": i % 2 == 0})),
    ],
    ids=["prose", "lower case", "system prompt", "JSON"],
)
def test_customers_names_enter_no_token(write, tmp_path):
    new, _ = learn([write(i, NAMES[i % 3]) for i in range(150)])
    new.save_pretrained(tmp_path)
    written = "".join(path.read_text() for path in tmp_path.iterdir())
    assert not [word for name in NAMES for word in name.split() if word in written]


def test_an_excluded_string_is_in_no_file_even_as_a_label_or_a_key(tmp_path):
    firms = ("AcmeCorp", "Globex", "Initech")
    for number, write in enumerate(
        (lambda firm: f"Send it to {firm} today.", lambda firm: json.dumps({"AcmeCorp_id": firm}))
    ):
        new, _ = learn([toys.chat(str(i), write(firms[i % 3])) for i in range(90)], exclude=["AcmeCorp"])
        new.save_pretrained(tmp_path / str(number))
    assert not [path for path in tmp_path.glob("*/*") if "AcmeCorp" in path.read_text()]


def test_a_stop_that_the_config_names_enters_no_token():
    base = toys.tokenizer()
    (stop,) = base.encode(" end")
    rows = [{"prompt": f"{i}\n", "completion": f"Part {i} is at its end"} for i in range(60)]
    new, _ = learn(rows, base, model_config={"eos_token_id": [base.eos_token_id, stop]})
    assert split_text(new, "Part 7 is at its end")[-2:] == [" is at its", " end"]


@pytest.mark.parametrize("style", toys.STYLES)
def test_every_roles_header_can_be_found_by_its_ids(style):
    turns = [
        ("system", "Sort it."),
        ("user", "Ticket: {}"),
        ("assistant", "Look."),
        ("tool", "Result: {}"),
        ("assistant", "Done."),
    ]
    rows = [{"messages": [{"role": role, "content": text.format(i)} for role, text in turns]} for i in range(60)]
    new, _ = learn(rows, toys.tokenizer(style))
    ids = new.encode(new.apply_chat_template(rows[0]["messages"], tokenize=False), add_special_tokens=False)
    for role in ("system", "user", "tool", "assistant"):
        header = new.encode(f"<|im_start|>{role}\n", add_special_tokens=False)
        assert sum(ids[at : at + len(header)] == header for at in range(len(ids))) == 1 + (role == "assistant")


def test_a_calls_structure_fuses_whatever_the_tool_and_an_unseen_tool_is_spelt_as_a_seen_one():
    generator, rows = random.Random(0), []
    names = [f"{verb}_{noun}" for verb in ("find", "open", "close") for noun in ("file", "list", "value", "group")]
    for i in range(300):
        offered = generator.sample(names, 8)
        tools = [{"name": name, "parameters": {"target_path": "string"}} for name in offered]
        call = {"function": {"name": offered[0], "arguments": {"target_path": f"p{i}"}}}
        generator.shuffle(tools)
        answer = {"role": "assistant", "content": "", "tool_calls": [call]}
        rows.append({"messages": [{"role": "user", "content": f"Do p{i}"}, answer], "tools": tools})
    new, _ = learn(rows)
    for name in ("find_file", "print_usage"):
        tokens = split_text(new, json.dumps({"name": name, "arguments": {"target_path": "p"}}))
        assert tokens == [
            '{"name": "',
            *split_text(toys.tokenizer(), name),
            '", "arguments":',
            ' {"target_path": "',
            "p",
            '"}}',
        ]


@pytest.mark.parametrize("layout", ["tools", "system prompt"])
def test_definitions_that_vary_get_no_tokens_of_their_own(layout):
    rows = []
    for i in range(200):
        name = ("seat", "room", "guest", "night", "bag", "car", "day")[i % 7] + "_count"
        tools = [{"name": f"get{i % 7}", "parameters": {"properties": {name: {"type": "int"}}, "required": [name]}}]
        call = {"function": {"name": f"get{i % 7}", "arguments": {name: f"p{i}x"}}}
        messages = [{"role": "user", "content": f"Do p{i}x"}, {"role": "assistant", "tool_calls": [call]}]
        system = {"role": "system", "content": json.dumps(tools)}
        rows.append({"messages": messages, "tools": tools} if layout == "tools" else {"messages": [system, *messages]})
    texts = new_texts(rows).split("\0")
    assert '", "arguments":' in texts
    assert [text for text in texts if re.search(r'required|properties|parameters|^": \{"$', text)] == []
    assert "required" in new_texts(rows, disabled_rules=["records"])


def booking(i, n_tools=5):
    """One of several tools, with a definition in JSON Schema. The first has an argument named as a schema's key is."""
    name = ("type", "seat_count", "room_count", "guest_count", "night_count")[i % n_tools]
    properties = {key: {"type": "string", "description": f"The {key} to book"} for key in ("city", name)}
    call = {"name": f"book{i % n_tools}", "arguments": {"city": f"p{i}x", name: f"q{i}x"}}
    messages = [
        {"role": "system", "content": "You book what the customer asks for."},
        {"role": "user", "content": f"q{i}x in p{i}x"},
        {"role": "assistant", "tool_calls": [{"function": call}]},
    ]
    return {"messages": messages, "tools": [{"name": call["name"], "parameters": {"properties": properties}}]}


def test_a_system_prompt_is_read_in_the_bases_tokens_where_the_tools_vary():
    rows = [booking(i) for i in range(300)]
    assert "You book what" not in new_texts(rows)
    assert "You book what" in new_texts(rows, disabled_rules=["records"])


@pytest.mark.parametrize("share_without", [0, 0.1])
def test_a_call_with_no_arguments_is_spelt_as_any_other_up_to_their_brace(share_without):
    """Even if training shows such calls. With the brace fused, SmolLM2 gave nearly every new tool some arguments."""
    rows = [booking(i) for i in range(300)]
    for row in rows[: round(share_without * len(rows))]:
        row["messages"][-1]["tool_calls"][0]["function"]["arguments"] = {}
    new, _ = learn(rows)
    start = ['{"name": "', "a", '", "arguments":']
    assert split_text(new, '{"name": "a", "arguments": {"city": "p"}}')[:3] == start
    assert split_text(new, '{"name": "a", "arguments": {}}') == [*start, *split_text(toys.tokenizer(), " {}}")]


def test_a_system_prompt_fuses_where_the_tools_are_always_the_same():
    assert "You book what" in new_texts([booking(i, n_tools=1) for i in range(300)])


def test_a_rare_argument_is_a_copy_though_every_schema_has_a_key_of_its_name():
    texts = new_texts([booking(i) for i in range(300)])
    assert '{"city": "' in texts
    assert "type" not in texts


@pytest.mark.parametrize("in_system_prompt", [False, True])
@pytest.mark.parametrize(
    ("tools_vary", "n_rows", "is_fused"), [(True, 1300, False), (False, 200, True), (True, 5500, True)]
)
def test_an_arguments_name_fuses_unless_it_is_seldom_shown(tools_vary, n_rows, is_fused, in_system_prompt):
    arguments = [f"{noun}_count" for noun in ("seat", "room", "guest", "night", "bag")]
    tools = [{"name": f"book{i}", "parameters": {"city": "string", name: "int"}} for i, name in enumerate(arguments)]
    rows = []
    for i in range(n_rows):
        call = {"function": {"name": f"book{i % 5}", "arguments": {"city": f"p{i}x", arguments[i % 5]: 1000 + i}}}
        messages = [{"role": "user", "content": f"{1000 + i} in p{i}x"}, {"role": "assistant", "tool_calls": [call]}]
        offered = [tools[i % 5]] if tools_vary else tools
        system = {"role": "system", "content": json.dumps(offered)}
        rows.append({"messages": [system, *messages]} if in_system_prompt else {"messages": messages, "tools": offered})
    texts = new_texts(rows)
    opening = ['", "arguments":', ' {"city": "'] if tools_vary else ['", "arguments": {"city": "']
    assert set(opening) <= set(texts.split("\0"))
    assert ("guest" in texts) == is_fused


@pytest.mark.parametrize(
    ("word", "n_rows", "is_fused"),
    [("file", 1000, True), ("file", 300, False), ("File", 1000, False), ("jquigley", 1000, False)],
    ids=["common", "seldom shown", "a name", "a handle"],
)
def test_a_copied_word_fuses_into_prose_if_it_is_ordinary_and_often_shown(word, n_rows, is_fused):
    assert len(toys.tokenizer().encode(" file")) == 1
    words = [word if i % 4 == 0 else f"w{i}w" for i in range(n_rows)]
    rows = [toys.chat(f"{each} x{i}x", f"x{i}x is with {each} for now") for i, each in enumerate(words)]
    assert (word in new_texts(rows)) == is_fused


def test_a_key_counts_as_common_by_all_the_examples_and_not_by_the_sample():
    rows = []
    for i in range(4500):  # The sample is 3,000, and has 150 of the 225.
        key = "guest_count" if i % 20 == 0 else f"k{i}k"
        rows.append(toys.chat(f"Give {key}", json.dumps({key: 1000 + i})))
    assert "guest_count" in new_texts(rows)


def test_prose_under_a_key_holds_no_decisions():
    generator = random.Random(0)

    def reasoning():
        who, what = generator.choice(("poster", "author", "writer")), generator.choice(("work", "money", "school"))
        return f"The {who} is worried about {what}. They wrote {generator.getrandbits(20)} words on it, and then some."

    rows = [toys.chat(str(i), json.dumps({"cause": "ab"[i % 2], "reasoning": reasoning()})) for i in range(200)]
    assert learn(rows)[1].decision_keys == ["cause"]


@pytest.mark.parametrize("name", ["qwen3", "gemma3", "smollm2"])
def test_phrases_inside_clauses_without_spaces_fuse_and_the_rest_keeps_the_bases_tokens(name, tmp_path):
    generator, base = random.Random(0), real.tokenizer(name)
    nouns = re.findall("..", "天气学校工作家庭健康金钱朋友考试睡眠交通房子孩子身体老板同事宠物旅行比赛邻居天空")

    def row(i):
        a, b, c, d = generator.sample(nouns, 4)
        name = ("王小明", "李大龙", "赵春花")[i % 3]
        return {"prompt": f"{i}{name}\n", "completion": f"{a}{b}这表明发帖者正在经历与{c}{d}有关的压力和焦虑{name}"}

    new, report = learn([row(i) for i in range(150)], base, vocab_size=len(base))
    assert saving(report.tokens["fields"]["assistant"]) > 0.4
    tokens = split_text(new, "量子力学这表明发帖者正在经历与天文学")
    assert tokens == [*split_text(base, "量子力学"), "这表明发帖者正在经历与", *split_text(base, "天文学")]
    assert not [token for token in report.new_tokens if "小明" in token.text]
    new.save_pretrained(tmp_path)
    assert_valid(tmp_path)


@pytest.mark.parametrize(("own_answers", "is_fused"), [("auto", True), (False, False)])
def test_on_peoples_wording_only_a_phrase_that_its_first_word_foretells_is_fused(own_answers, is_fused):
    rng, words = random.Random(0), ["parser", "value", "option", "string", "help", "action", "file", "list", "group"]
    endings = ["is not here", "was read twice", "has no name", "can be used"]

    def answer():
        middle = " ".join(rng.choices(words, k=5))
        return f"{rng.choice(words)} which {rng.choice(endings)} {middle} according to plan {rng.choice(words)}"

    texts = new_texts([toys.chat(f"Say {i}", answer()) for i in range(400)], own_answers=own_answers)
    assert "according to plan" in texts
    assert ("which was read twice" in texts) == is_fused


def test_a_system_prompt_is_in_no_token_unless_asked_and_the_report_says_what_that_would_save(tmp_path):
    system = "You route messages for the bank. Never mention the unreleased overdraft plan."
    rows = [
        toys.chat(f"Card {i} is lost.", json.dumps({"queue": ("cards", "loans")[i % 2]}), system) for i in range(200)
    ]
    (new, report), (_, asked) = learn(rows), learn(rows, learn_prompts=True)
    new.save_pretrained(tmp_path)
    write_report(report, tmp_path)
    assert split_text(new, system) == split_text(toys.tokenizer(), system)
    assert not any(b"overdraft" in data for data in toys.contents(tmp_path).values())
    assert "learn_prompts=True" in html.unescape((tmp_path / "README.md").read_text())
    saved = report.cost["per_1000_requests"]["after"] - asked.cost["per_1000_requests"]["after"]
    assert saved == pytest.approx(report.cost["learn_prompts_saving_per_1000_requests"], rel=0.35)
