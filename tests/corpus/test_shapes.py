"""Data as it is published: what `vocabx adapt` trains on, what the callback lets through, and what they say."""

import json

import pytest
import toys
from datasets import Dataset
from trainers import config, sft

from vocabx_hf import VocabXCallback, VocabXError
from vocabx_hf.corpus.reading.sources import Source
from vocabx_hf.corpus.rendering.render import Renderer
from vocabx_hf.corpus.seen import SeenPrompts
from vocabx_hf.training.labels import labelled_ids, tokenize_examples

END = "<|im_end|>"


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def said(who, value, **more):
    return {"from": who, "value": value, **more}


def text_of(*turns):
    return "".join(f"<|im_start|>{role}\n{content}{END}\n" for role, content in turns)


ASK, REPLY, BAD = turn("user", "Ask?"), turn("assistant", "Reply."), turn("assistant", "BAD")
PLAIN = text_of(("user", "Ask?"), ("assistant", "Reply."))
SYSTEM = text_of(("system", "Be brief.")) + PLAIN
FUNCTION, SCHEMA = {"name": "find", "arguments": {"crate": "K1"}}, {"name": "find", "description": "Finds"}
AS_TEXT = {"name": "find", "arguments": '{"crate": "K1"}'}
CALL = json.dumps(FUNCTION)
CALLED = text_of(
    ("system", json.dumps({"type": "function", "function": SCHEMA}) + "\n"),
    *(("user", "Ask?"), ("assistant", CALL), ("tool", "4"), ("assistant", "Reply.")),
)
TOOLS = [{"type": "function", "function": SCHEMA}]
AFTER_BAD = text_of(("user", "Ask?"), ("assistant", "BAD")) + PLAIN

# name: (an example, the text that the model sees, its answers)
SHAPES = {
    "ShareGPT": (
        {"system": "Be brief.", "conversations": [said("human", "Ask?"), said("gpt", "Reply.")]},
        SYSTEM,
        ["Reply."],
    ),
    "ShareGPT's calls": (
        {
            "conversations": [
                said("human", "Ask?"),
                said("function_call", CALL),
                said("observation", "4"),
                said("gpt", "Reply."),
            ],
            "tools": json.dumps([SCHEMA]),
        },
        CALLED,
        [CALL, "Reply."],
    ),
    "OpenAI's calls": (
        {
            "messages": [
                ASK,
                turn("assistant", None, tool_calls=[{"id": "1", "function": AS_TEXT}]),
                turn("tool", "4"),
                REPLY,
            ],
            "tools": TOOLS,
        },
        CALLED,
        [CALL, "Reply."],
    ),
    "OpenAI's old calls": (
        {
            "messages": [
                ASK,
                turn("assistant", None, function_call=AS_TEXT),
                turn("function", "4", name="find"),
                REPLY,
            ],
            "functions": [SCHEMA],
        },
        CALLED,
        [CALL, "Reply."],
    ),
    "calls in parts": (
        {
            "messages": [
                turn("user", [{"type": "text", "text": "Ask?"}]),
                turn("assistant", [{"type": "tool_use", "name": "find", "input": {"crate": "K1"}}]),
                turn("user", [{"type": "tool_result", "content": "4"}]),
                turn("assistant", [{"type": "output_text", "text": "Reply."}]),
            ],
            "tools": TOOLS,
        },
        CALLED,
        [CALL, "Reply."],
    ),
    "parts": (
        {
            "messages": [
                turn("User", [{"type": "text", "value": "Ask?"}]),
                turn("Assistant", [{"type": "text", "value": v} for v in ("Re", "ply.")]),
            ]
        },
        PLAIN,
        ["Reply."],
    ),
    "a refusal": ({"messages": [ASK, turn("assistant", None, refusal="Reply.")]}, PLAIN, ["Reply."]),
    "weights": ({"messages": [ASK, {**BAD, "weight": 0}, ASK, {**REPLY, "weight": 1}]}, AFTER_BAD, ["Reply."]),
    "loss flags": (
        {
            "conversations": [
                said("human", "Ask?"),
                said("gpt", "BAD", loss=False),
                said("human", "Ask?"),
                said("gpt", "Reply."),
            ]
        },
        AFTER_BAD,
        ["Reply."],
    ),
    "Alpaca": (
        {"system": "Be brief.", "history": [["Ask?", "Reply."]], "instruction": "Double it", "input": 21, "output": 42},
        SYSTEM + text_of(("user", "Double it\n\n21"), ("assistant", "42")),
        ["Reply.", "42"],
    ),
    "a prompt beside the chat": ({"prompt": "Ask?", "messages": [ASK, REPLY]}, PLAIN, ["Reply."]),
    "a text beside the prompt": ({"prompt": "Ask? ", "completion": "42", "text": "BAD"}, f"Ask? 42{END}", ["42"]),
    "a prompt of messages": ({"prompt": [ASK], "completion": "Reply."}, PLAIN, ["Reply."]),
    "an object": ({"prompt": "Rate it\n", "completion": {"é": 4}}, f'Rate it\n{{"é": 4}}{END}', ['{"é": 4}']),
    "ShareGPT's pairs": (
        {"conversations": [said("human", "Ask?")], "chosen": said("gpt", "Reply."), "rejected": said("gpt", "BAD")},
        PLAIN,
        ["Reply."],
    ),
    "TRL's pairs": ({"prompt": [ASK], "chosen": [REPLY], "rejected": [BAD]}, PLAIN, ["Reply."]),
    "pairs of whole chats": (
        {"prompt": "Ask?", "chosen": [ASK, REPLY], "rejected": [ASK, BAD], "messages": [ASK, REPLY]},
        PLAIN,
        ["Reply."],
    ),
    "Orca's pairs": (
        {"system": "Be brief.", "question": "Ask?", "chosen": "Reply.", "rejected": "BAD"},
        SYSTEM,
        ["Reply."],
    ),
    "pairs of whole texts": (
        {"chosen": "Human: Hi\n\nAssistant: So it is", "rejected": "Human: Hi\n\nAssistant: So BAD"},
        f"Human: Hi\n\nAssistant: So it is{END}",
        [" So it is"],
    ),
    "OpenAI's pairs": (
        {"input": {"messages": [ASK]}, "preferred_output": [REPLY], "non_preferred_output": [BAD]},
        PLAIN,
        ["Reply."],
    ),
    "OpenAI's Responses": (
        {
            "input": [
                ASK,
                {"type": "function_call", "call_id": "1", **AS_TEXT},
                {"type": "function_call_output", "call_id": "1", "output": "4"},
            ],
            "output": [
                {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Reply."}]}
            ],
            "tools": [{"type": "function", **SCHEMA}],
        },
        CALLED,
        [CALL, "Reply."],
    ),
    "Gemini": (
        {
            "systemInstruction": {"parts": [{"text": "Be brief."}]},
            "contents": [
                {"role": "user", "parts": [{"text": "Ask?"}]},
                {"role": "model", "parts": [{"text": "Reply."}]},
            ],
        },
        SYSTEM,
        ["Reply."],
    ),
    "Gemini's calls": (
        {
            "contents": [
                {"role": "user", "parts": [{"text": "Ask?"}]},
                {"role": "model", "parts": [{"functionCall": {"name": "find", "args": {"crate": "K1"}}}]},
                {"role": "user", "parts": [{"functionResponse": {"name": "find", "response": "4"}}]},
                {"role": "model", "parts": [{"text": "Reply."}]},
            ],
            "tools": [{"functionDeclarations": [SCHEMA]}],
        },
        CALLED,
        [CALL, "Reply."],
    ),
    "Bedrock's calls": (
        {
            "schemaVersion": "bedrock-conversation-2024",
            "messages": [
                turn("user", [{"text": "Ask?"}]),
                turn("assistant", [{"toolUse": {"toolUseId": "1", "name": "find", "input": {"crate": "K1"}}}]),
                turn("user", [{"toolResult": {"toolUseId": "1", "content": [{"text": "4"}]}}]),
                turn("assistant", [{"text": "Reply."}]),
            ],
            "toolConfig": {"tools": [{"toolSpec": SCHEMA}]},
        },
        CALLED,
        [CALL, "Reply."],
    ),
    "XTuner": ({"conversation": [{"system": "Be brief.", "input": "Ask?", "output": "Reply."}]}, SYSTEM, ["Reply."]),
    "BOS and EOS": ({"text": f"<s>{PLAIN.strip()}"}, PLAIN, [f"<s>{PLAIN.strip().removesuffix(END)}"]),
}


def read(folder, rows, **keywords):
    return list(Source(str(toys.write_examples(folder / "a.jsonl", rows)), **keywords))


def decoded(tokenizer, row):
    """(all the text, the text that has labels)"""
    masks = [row[name] for name in ("completion_mask", "assistant_masks") if name in row]  # Older TRL keeps these.
    labels = row.get("labels") or [i for i, *kept in zip(row["input_ids"], *masks, strict=True) if all(kept)]
    return tokenizer.decode(row["input_ids"]), tokenizer.decode([i for i in labels if i != -100])


def with_callback(rows, folder, tokenizer=None, formatting_func=None, **settings):
    tokenizer = tokenizer or toys.tokenizer()
    args, callbacks = config(folder, **settings), [VocabXCallback(method="none")]
    trainer = sft(toys.model(tokenizer), tokenizer, rows, args, callbacks=callbacks, formatting_func=formatting_func)
    return [decoded(tokenizer, row) for row in trainer.train_dataset]


@pytest.mark.parametrize("shape", SHAPES)
def test_adapt_trains_on_what_the_author_meant(shape, tmp_path):
    row, text, answers = SHAPES[shape]
    tokenizer, is_chat = toys.tokenizer("llama"), text.endswith("\n") and "text" not in row
    ((seen, learnt),) = (decoded(tokenizer, each) for each in tokenize_examples(read(tmp_path, [row]), tokenizer, 999))
    assert seen.strip() == ("" if is_chat else "<s>") + text.strip()
    assert learnt == "".join(answer + END for answer in answers)


@pytest.mark.parametrize("shape", sorted(SHAPES.keys() - {"BOS and EOS"}))
def test_the_callback_refuses_a_shape_that_trl_would_misread_and_names_the_example(shape, tmp_path):
    with pytest.raises(VocabXError, match="Example 1 of the training data"):
        with_callback([SHAPES[shape][0]], tmp_path)


@pytest.mark.parametrize(
    "rows",
    [
        [{"messages": [ASK, REPLY], "source": "web"}, {"messages": [ASK], "source": "web"}],
        [{"prompt": f"Is {i} odd?\n", "completion": ("no", "yes")[i], "label": bool(i)} for i in range(2)],
        [{"conversations": [said("user", "Ask?"), said("assistant", "Reply.")]}],
        [{"text": "<s>Hi"}],
    ],
    ids=["no answer", "label", "from and value", "BOS"],
)
def test_trl_trains_on_the_same_rows_with_the_callback_as_without(rows, tmp_path):
    tokenizer = toys.tokenizer("llama")
    plain = sft(toys.model(tokenizer), tokenizer, rows, config(tmp_path))
    assert with_callback(rows, tmp_path, toys.tokenizer("llama")) == [
        decoded(tokenizer, r) for r in plain.train_dataset
    ]


def test_the_nulls_that_arrow_adds_to_calls_are_refused_with_a_fix_that_works(tmp_path):
    calls = [{"function": {"name": "f", "arguments": {key: 1}}} for key in "ab"]
    rows = [{"messages": [ASK, turn("assistant", "", tool_calls=[call])]} for call in calls]
    with pytest.raises(VocabXError, match='on_mixed_types="use_json"'):
        with_callback(rows, tmp_path)
    mended = Dataset.from_list(rows, on_mixed_types="use_json")
    learnt = [learnt for _, learnt in with_callback(mended, tmp_path, assistant_only_loss=True)]
    assert learnt == [json.dumps(call["function"]) + END for call in calls]


def test_a_second_bos_is_pointed_out(tmp_path, caplog):
    with_callback([{"a": "Hi"}], tmp_path, toys.tokenizer("llama"), lambda row: f"<s>{row['a']}")
    assert "adds a second one" in caplog.text


@pytest.mark.parametrize(
    ("wanted", "unwanted", "notice"),
    [
        ({"messages": [ASK, REPLY], "kto_tag": True}, {"messages": [ASK, BAD], "kto_tag": False}, "unwanted"),
        ({"messages": [ASK, REPLY]}, {"messages": [turn("user", "BAD")]}, "no answer"),
    ],
)
def test_a_files_example_without_a_wanted_answer_is_left_out_and_counted(wanted, unwanted, notice, tmp_path, caplog):
    (kept,) = read(tmp_path, [unwanted, wanted])
    assert "Reply." in str(kept) and "BAD" not in str(kept)
    assert [message for message in caplog.messages if "1 of 2" in message and notice in message]
    with pytest.raises(VocabXError, match="no answer to train on"):
        read(tmp_path, [unwanted])


def test_a_label_that_may_name_a_class_drops_no_row(tmp_path):
    rows = [{"prompt": f"Is {i} odd?\n", "completion": ("no", "yes")[i % 2], "label": bool(i % 2)} for i in range(6)]
    for skips in (False, True):
        with pytest.raises(VocabXError, match="kto_tag"):
            read(tmp_path, rows, skip_bad_rows=skips)
    assert len(read(tmp_path, rows, columns={"prompt": "prompt", "completion": "completion"})) == len(rows)


@pytest.mark.parametrize(
    "row",
    [{"messages": [ASK, BAD]}, SHAPES["ShareGPT"][0], {"instruction": "Ask?", "output": "BAD"}],
    ids=["messages", "ShareGPT", "Alpaca"],
)
def test_a_false_label_stops_the_run_beside_an_answer_of_any_shape(row, tmp_path):
    with pytest.raises(VocabXError, match="kto_tag"):
        read(tmp_path, [{**row, "label": True}, {**row, "label": False}])


@pytest.mark.parametrize("column", ["contents", "input", "system_instruction"])
def test_a_spare_column_with_a_hosted_formats_name_is_only_spare(column):
    assert toys.parsed([{"messages": [ASK, REPLY], column: ["one page", "another"]}])[0].to_row()["messages"] == [
        ASK,
        REPLY,
    ]


def test_a_long_chat_is_rendered_a_few_times_and_not_once_for_each_turn(monkeypatch):
    def n_messages_rendered(n_exchanges):
        tokenizer, rendered = toys.tokenizer(), []
        stock = tokenizer.apply_chat_template
        monkeypatch.setattr(tokenizer, "apply_chat_template", lambda m, **k: rendered.extend(m) or stock(m, **k))
        (chat,), renderer = toys.parsed([{"messages": [ASK, REPLY] * n_exchanges}]), Renderer(tokenizer)
        SeenPrompts.of([chat], renderer)
        labelled_ids(chat, tokenizer, renderer)
        return len(rendered)

    assert 0 < n_messages_rendered(320) < 10 * n_messages_rendered(40)


@pytest.mark.parametrize(
    ("row", "settings", "message"),
    [
        ({"messages": [ASK, REPLY, ASK, {**BAD, "weight": 0}, ASK, REPLY]}, {}, "weight of 0"),
        ({"messages": [ASK, BAD], "kto_tag": False}, {}, "unwanted"),
        (SHAPES["ShareGPT"][0], {}, "where .* is meant"),
        (
            SHAPES["OpenAI's calls"][0],
            {"tokenizer": toys.tokenizer(template=toys.TEMPLATE.replace("m.tool_calls or ", ""))},
            "the tool call",
        ),
    ],
)
def test_the_callback_says_what_trl_would_train_on_wrongly(row, settings, message, tmp_path):
    with pytest.raises(VocabXError, match=f"Example 1 of the training data: .*{message}"):
        with_callback([row], tmp_path, **settings)


def test_the_callback_names_unused_columns_and_counts_examples_cut_to_no_label(tmp_path, caplog):
    rows = [{"prompt": "Ask? " * n, "completion": "Reply.", "source": "web"} for n in (1, 50)]
    n_kept = len(with_callback(rows, tmp_path, max_length=30))
    assert caplog.text.count("`source`") == 1
    assert ("1 of 2 examples have no label" in caplog.text) == (n_kept == 1)  # Older TRL keeps them.


def test_an_answer_with_a_weight_of_0_is_priced_as_a_prompt():
    parts = Renderer(toys.tokenizer()).render(*toys.parsed([SHAPES["weights"][0]])).parts
    assert [role for role, text in parts if "BAD" in text] == ["user"]


def test_a_long_chat_is_cut_after_its_last_answer_and_what_is_lost_is_counted(caplog):
    tokenizer, long = toys.tokenizer(), turn("user", "thanks " * 60)
    rows = toys.parsed({"messages": chat} for chat in ([ASK, REPLY, long], [long, REPLY], [ASK]))
    assert [decoded(tokenizer, row)[1] for row in tokenize_examples(rows, tokenizer, 40)] == [f"Reply.{END}"] * 2
    assert "1 of 3 examples have no label" in caplog.text and "1 of 3 examples lose their start" in caplog.text
    with pytest.raises(VocabXError, match="No example has an answer"):
        tokenize_examples(rows[2:], tokenizer, 40)


def test_prompts_alone_are_read_where_they_are_enough(tmp_path):
    rows = read(tmp_path, [{"prompt": "Ask?"}, {"messages": [ASK]}, {"messages": [ASK, REPLY]}], prompts_alone=True)
    prompt = PLAIN.partition("Reply.")[0]
    assert [Renderer(toys.tokenizer()).question(row)[:2] for row in rows] == [
        ("Ask?", False),
        (prompt, True),
        (prompt, True),
    ]


def test_unused_columns_are_named_once_with_the_flags_that_read_them(vocabx, base_folder, tmp_path, caplog):
    (data := tmp_path / "a.csv").write_text("text,Label,empty\nGreat phone,positive,\nBroke at once,negative,\n")
    assert vocabx("analyze", "--model", base_folder, "--data", data, "--eval-data", data)[0] == 0
    (notice,) = (message for message in caplog.messages if "Label" in message)
    assert "--prompt-column" in notice and "empty" not in notice


def test_chat_puts_two_columns_through_the_template(vocabx, base_folder, tmp_path, caplog):
    row, columns = (
        {"question": "Ask?", "answer": "Reply.", "system": "Be brief."},
        {"prompt": "question", "completion": "answer"},
    )
    (example,) = read(tmp_path, [row], columns=columns, chat=True)
    assert Renderer(toys.tokenizer()).render(example).text == SYSTEM
    job = ["analyze", "--model", base_folder, "--data", tmp_path / "a.jsonl"]
    code, _, error = vocabx(*job)
    assert code == 2 and "--prompt-column" in error and "--chat" in error and "--skip-bad-rows" not in error
    job += ["--prompt-column", "question", "--completion-column", "answer"]
    assert vocabx(*job, "--chat")[0] == 0 and not caplog.text
    assert vocabx(*job)[0] == 0 and "nothing separates" in caplog.text and "--chat" in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", json.dumps({"messages": [ASK, REPLY], "tools": "[{'name': 'f'}]"}), "line 1: `tools` is text"),
        ("a.jsonl", json.dumps({"messages": [ASK, REPLY], "tools": [1]}), "line 1: `tools` is not a list of objects"),
        (
            "a.jsonl",
            json.dumps({"messages": [ASK, turn("assistant", "", tool_calls=[7])]}),
            "line 1: A tool call has no name",
        ),
        ("a.jsonl", json.dumps({"messages": [ASK, {**REPLY, "weight": 0.5}]}), "line 1: An answer's `weight` is 0.5"),
        ("a.csv", "messages\n" + "[" * 10_000, "line 2: `messages` is nested too deeply"),
    ],
    ids=range(5),
)
def test_a_bad_field_exits_2_with_its_file_and_line(name, content, message, vocabx, base_folder, tmp_path):
    (tmp_path / name).write_text(content)
    code, _, error = vocabx("analyze", "--model", base_folder, "--data", tmp_path / name)
    assert code == 2 and f"{name}, {message}" in error


def test_a_chat_that_the_template_cannot_write_is_a_bad_example(tmp_path):
    renderer = Renderer(toys.tokenizer(template=toys.TEMPLATE.replace("m.tool_calls or ", "")))
    rows = [{"messages": [ASK, REPLY]}, SHAPES["OpenAI's calls"][0]]
    with pytest.raises(VocabXError, match=r"line 2: .* does not write the tool call"):
        read(tmp_path, rows, renderer=lambda: renderer)
    assert read(tmp_path, rows, renderer=lambda: renderer, skip_bad_rows=True) == toys.parsed(rows[:1])


def test_empty_prompts_and_empty_files_are_named(tmp_path, caplog):
    (tmp_path / "b.jsonl").touch()
    toys.write_examples(tmp_path / "a.jsonl", [{"messages": [turn("user", None), REPLY]}, {"messages": [ASK, REPLY]}])
    assert len(list(Source(str(tmp_path)))) == 2
    assert "1 of 2 examples have an empty prompt" in caplog.text and "b.jsonl holds no example" in caplog.text
    with pytest.raises(VocabXError, match="line 1: `prompt` is null"):
        read(tmp_path, [{"prompt": None, "completion": "Reply."}])
