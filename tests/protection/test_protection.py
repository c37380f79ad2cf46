import json
import random

import pytest
import toys

from vocabx_hf import VocabXTokenizerTrainer
from vocabx_hf.tokenizer.checks import split_text

MOODS = ["rather gloomy", "Overjoyed", "indifferentish"]
FORMATS = {
    "json": lambda mood, name: json.dumps({"result": {"mood": mood, "who": name}}),
    "compact": lambda mood, name: json.dumps({"mood": mood, "who": name}, separators=(",", ":")),
    "pretty": lambda mood, name: json.dumps([{"mood": mood, "who": name}], indent=2),
    "fenced": lambda mood, name: f"```json\n{json.dumps({'mood': mood, 'who': name})}\n```",
    "thinking": lambda mood, name: f'<think>\n"mood": "{name}"\n</think>\n\n{json.dumps({"mood": mood, "who": name})}',
    "lists": lambda mood, name: json.dumps({"who": [name, name], "mood": [mood]}),
    "tags": lambda mood, name: f"<mood>{mood}</mood>\n<who>{name}</who>",
    "json in a tag": lambda mood, name: f"<answer>\n{json.dumps({'mood': mood, 'who': name})}\n</answer>",
    "json after a label": lambda mood, name: f"Action: greet {json.dumps({'mood': mood, 'who': name})}",
    "lines": lambda mood, name: f"mood: {mood}\nwho: {name}",
}


def learn(write, style="qwen", values=MOODS, **options):
    generator = random.Random(0)
    names = ["".join(generator.choices("aeioubdklmnrst", k=7)) for _ in range(90)]
    rows = [toys.chat(f"How is {name}?", write(generator.choice(values), name)) for name in names]
    trainer = VocabXTokenizerTrainer(toys.tokenizer(style), **options)
    new = trainer.train_from_iterator(rows)
    return new, {found["key"]: found["kind"] for found in trainer.report.protected["keys"]}


def pieces(tokenizer, text):
    return [piece.strip() for piece in split_text(tokenizer, text)]


@pytest.mark.parametrize("style", ["qwen", "gemma"])
@pytest.mark.parametrize("name", FORMATS)
def test_auto_finds_decisions_and_copies(name, style):
    new, kinds = learn(FORMATS[name], style)
    assert kinds == {"mood": "decision", "who": "copy"}
    for mood in MOODS:
        assert mood in pieces(new, FORMATS[name](mood, "someone"))
    unseen = FORMATS[name]("never seen", "ünknown")
    assert new.decode(new.encode(unseen, add_special_tokens=False)) == unseen


def test_auto_finds_bare_labels():
    new, kinds = learn(lambda mood, name: mood)
    assert kinds == {"(answer)": "decision"}
    assert [len(new.tokenize(mood)) for mood in MOODS] == [1, 1, 1]


def test_auto_finds_a_tool_calls_name_and_arguments():
    rows = []
    for i in range(60):
        call = {"name": ("FindEvents", "BuyTickets")[i % 2], "arguments": {"city": f"Town{i}x", "seats": i % 3}}
        row = toys.chat(f"Something in Town{i}x", "")
        row["messages"].append({"role": "assistant", "content": None, "tool_calls": [{"function": call}]})
        rows.append({**row, "tools": [{"name": "FindEvents"}, {"name": "BuyTickets"}]})
    trainer = VocabXTokenizerTrainer(toys.tokenizer())
    trainer.train_from_iterator(rows)
    kinds = {found["key"]: found["kind"] for found in trainer.report.protected["keys"]}
    assert kinds == {"name": "decision", "city": "copy", "seats": "decision"}


@pytest.mark.parametrize("form", ["2019-03-0{}", "0{}.03.2019", "3/{}/2019", "1{}:30", "2019年3月{}日"])
def test_dates_and_times_are_no_decisions_however_few(form):
    values = [form.format(day) for day in (1, 2, 3)]
    new, kinds = learn(FORMATS["json"], values=values)
    assert kinds["mood"] == "copy"
    spelt = toys.tokenizer().tokenize(json.dumps(values[0])[1:-1])
    assert new.tokenize(FORMATS["json"](values[0], "x"))[1 : 1 + len(spelt)] == spelt


def test_a_schemas_enum_makes_a_decision_of_a_value_that_never_varies():
    schema = {"pets": {"type": "string", "enum": ["allowed", "barred"]}, "v": {"enum": ["one"]}}
    rows = [
        toys.chat(f"{json.dumps(schema, indent=1)} Flat {i}?", '{"pets": "allowed", "v": "one"}') for i in range(60)
    ]
    trainer = VocabXTokenizerTrainer(toys.tokenizer())
    new = trainer.train_from_iterator(rows)
    assert [found["kind"] for found in trainer.report.protected["keys"]] == ["decision", "structure"]
    assert pieces(new, '{"pets": "allowed", "v": "one"}') == ['{"pets": "', "allowed", '", "v": "one"}']


def test_one_token_chooses_between_a_string_and_null():
    new, _ = learn(FORMATS["json"], values=["red", None, True, 120])
    for value in ("red", None, True, 120):
        assert json.dumps(value) in pieces(new, FORMATS["json"](value, "x"))


def test_a_numeric_decision_does_not_change_how_numbers_split_elsewhere():
    new, _ = learn(FORMATS["json"], values=[120, 160])
    assert new.tokenize("add 120 to 1600") == toys.tokenizer().tokenize("add 120 to 1600")


def test_values_that_their_place_fixes_are_structure():
    new, kinds = learn(lambda mood, name: json.dumps([{"part": "form", "mood": mood}, {"part": "style", "who": name}]))
    assert kinds["part"] == "structure"
    assert len(new.tokenize('[{"part": "form", "mood": "')) == 1


def test_a_mapping_overrides_auto_key_by_key():
    assert learn(FORMATS["json"], protect={"mood": "copy"})[1] == {"mood": "copy", "who": "copy"}
    assert learn(FORMATS["json"], protect={"mood": "decision"}, preset="max")[1] == {"mood": "decision"}


def test_with_nothing_protected_a_decision_fuses_with_its_json():
    new, kinds = learn(FORMATS["json"], protect="none", preset="max")
    assert kinds == {}
    assert MOODS[0] not in pieces(new, FORMATS["json"](MOODS[0], "x"))


def test_a_copied_value_keeps_the_bases_tokens_however_common_its_phrases():
    base = toys.tokenizer()
    titles = [f"the {toys.NEW_WORD} of the year {i}" for i in range(80)]
    rows = [toys.chat(f"Play {title}", json.dumps({"title": title})) for title in titles]
    new = VocabXTokenizerTrainer(base).train_from_iterator(rows)
    assert new.tokenize(json.dumps({"title": titles[0]}))[1:-1] == base.tokenize(titles[0])


@pytest.mark.parametrize("protect", [None, {"queue": "decision"}])
def test_chats_that_a_script_has_turned_into_plain_text_are_protected_too(protect):
    base = toys.tokenizer()
    for texts in (
        toys.texts(toys.tickets()),
        [base.apply_chat_template(r["messages"], tokenize=False) for r in toys.tickets()],
    ):
        trainer = VocabXTokenizerTrainer(base, protect=protect)
        new = trainer.train_from_iterator(texts)
        kinds = {found["key"]: found["kind"] for found in trainer.report.protected["keys"]}
        assert kinds == {"queue": "decision", "priority": "decision", "customer": "copy", "note": "free"}
        assert "BillingDispute" in pieces(new, '{"queue": "BillingDispute", "priority": 40}')


def test_the_odd_key_in_prose_is_not_protected():
    trainer = VocabXTokenizerTrainer(toys.tokenizer())
    trainer.train_from_iterator(toys.prose() + toys.texts(toys.tickets(30)))
    assert trainer.report.protected["keys"] == []
