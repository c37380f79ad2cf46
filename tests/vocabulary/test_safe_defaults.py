"""What the default preset keeps from new tokens in any format, and from pruning in any script."""

import json
import random
import re

import pytest
import toys
from answer_styles import STYLES, answers

from vocabx_hf import VocabXTokenizerTrainer
from vocabx_hf.publish.verify import assert_valid
from vocabx_hf.report import saving
from vocabx_hf.tokenizer.checks import split_text, token_spans


def learn(pairs, style="qwen", base=None, **options):
    trainer = VocabXTokenizerTrainer(base or toys.tokenizer(style), **options)
    new = trainer.train_from_iterator([toys.chat(prompt, answer) for prompt, answer, *_ in pairs])
    return new, {found["key"]: found for found in trainer.report.protected["keys"]}


@pytest.mark.parametrize("style", ["smol", "gemma"])
@pytest.mark.parametrize("name", STYLES)
def test_each_decision_is_a_token_and_the_structure_between_is_fused(name, style, tmp_path):
    template, structure = STYLES[name]
    new, _ = learn(answers(template, 300), style)
    for _, answer, edges in answers(template, 20, seed=1):
        assert {answer[a:b].strip() for a, b in token_spans(new, answer) for s, e in edges if a < e and b > s} == {
            answer[start:end] for start, end in edges
        }
        assert any(structure in token for token in split_text(new, answer))
    if style == "smol":
        new.save_pretrained(tmp_path)
        assert_valid(tmp_path)


def test_what_was_found_can_be_named():
    pairs = list(answers(STYLES["python"][0], 100))
    assert learn(pairs)[1].keys() == {"sentiment", "priority", "team"}
    assert learn(pairs, protect={"team": "none"})[1]["team"]["kind"] == "free"
    keys = learn(answers(STYLES["one name twice"][0], 100))[1]
    assert {key: found["kind"] for key, found in keys.items()} == {"category.name": "decision", "summary.name": "free"}


@pytest.mark.parametrize("write", [json.dumps, str], ids=["json", "python"])
def test_scores_ages_years_copied_numbers_and_combinations_are_no_decisions(write):
    generator, labels, pairs = random.Random(0), ["billing", "late delivery", "refund", "spam"], []
    for i in range(500):
        answer = {
            "score": round(generator.random(), 2),
            "age": generator.randint(18, 70),
            "year": generator.randint(2015, 2020),
            "seats": (seats := generator.randint(1, 6)),
            "stars": generator.randint(1, 5),
            "tags": ", ".join(sorted(generator.sample(labels, generator.randint(1, 3)))),
        }
        pairs.append((f"Booking b{i}x, for {seats} people", write(answer)))
    values = {value for found in learn(pairs)[1].values() for value in found["values"]}
    assert values == {*"12345", *labels}
    assert learn(pairs)[1]["stars"]["kind"] == "decision"


@pytest.mark.parametrize("style", ["llama", "gemma"])
def test_text_that_prose_copies_is_split_as_in_the_prompt(style):
    generator = random.Random(0)
    times = [
        f"{generator.randint(1, 3)}:{generator.choice((15, 30))} {generator.choice(('am', 'pm'))}" for _ in range(600)
    ]
    pairs = [
        (f"job{i} {time}", f"You will be expected there at {time} as agreed, {i}.") for i, time in enumerate(times)
    ]
    new, _ = learn(pairs, style)
    tokens = split_text(new, "You will be expected there at 3:15 am as agreed, x.")
    copied = split_text(toys.tokenizer(style), "job 3:15 am")[-4:]
    assert any(tokens[i : i + 4] == copied for i in range(len(tokens)))
    assert "will be expected" in tokens[0]


def test_what_varies_in_a_prompt_keeps_the_bases_tokens_and_boilerplate_is_fused_if_asked():
    phrases = ["in the moderate price range", "in the very cheap range", "on the waterfront"]
    new, _ = learn(
        [(f"Please describe this place: {i} {phrases[i % 3]}", "Fine.") for i in range(300)], learn_prompts=True
    )
    assert all(new.tokenize(f" {phrase}") == toys.tokenizer().tokenize(f" {phrase}") for phrase in phrases)
    prompt = new.apply_chat_template(toys.chat("Please describe this place: 7", "")["messages"], tokenize=False)
    assert any("describe this place" in token for token in split_text(new, prompt))


def test_a_templates_date_enters_no_token():
    base = toys.tokenizer(template="Today is {{ strftime_now('%d %b %Y') }}, a fine day\n" + toys.TEMPLATE)
    new, _ = learn(((f"Case {i}", "Fine.") for i in range(60)), base=base, learn_prompts=True)
    splits = [split_text(new, f"Today is {date}, a fine day\n") for date in ("26 Oct 2024", "27 Oct 2024")]
    assert len(splits[0]) == len(splits[1]) < len(split_text(base, "Today is 26 Oct 2024, a fine day\n"))


def test_reserved_tokens_that_the_data_uses_stay():
    base = toys.tokenizer()
    base.add_tokens([f"<unused{i}>" for i in range(600)])
    new, _ = learn(((f"Case {i}", "<unused7> done") for i in range(9)), base=base)
    assert [token for token in new.get_added_vocab() if "unused" in token] == ["<unused7>"]


def test_with_no_size_given_pruning_stops_before_it_would_lose(monkeypatch):
    monkeypatch.setattr("vocabx_hf.vocabulary.learner.DEFAULT_VOCAB_SIZE", 512)
    texts = toys.prose()
    random.Random(0).shuffle(texts)

    def growth(**options):
        trainer = VocabXTokenizerTrainer(toys.tokenizer(), **options)
        trainer.train_from_iterator(texts[:60], eval_data=texts[60:])
        return trainer.report.tokens["total"]["after"] / trainer.report.tokens["total"]["before"]

    assert growth() <= 1.005 < 1.1 < growth(vocab_size=512)


def test_a_loss_is_called_a_loss_and_a_small_saving_is_explained():
    def warnings(texts, **options):
        trainer = VocabXTokenizerTrainer(toys.tokenizer(), **options)
        trainer.train_from_iterator([toys.chat("Go on.", text) for text in texts])
        return " ".join(trainer.report.warnings)

    assert "This is a loss: answers take" in (lost := warnings(toys.prose(), vocab_size=512))
    assert "pruned. Raise vocab_size" in lost and "saves" not in lost
    assert "must occur in 10 examples, and there are 20" in warnings(toys.prose()[:20])


def test_the_saving_has_an_interval_that_holds_the_saving_on_much_more_data():
    small, large = VocabXTokenizerTrainer(toys.tokenizer()), VocabXTokenizerTrainer(toys.tokenizer())
    small.train_from_iterator(toys.tickets(60), eval_data=toys.tickets(12, seed=1))
    large.train_from_iterator(toys.tickets(60), eval_data=toys.tickets(500, seed=2))
    (low, high), (inner_low, inner_high) = (each.report.tokens["saving_interval"] for each in (small, large))
    assert low < saving(large.report.tokens["fields"]["assistant"]) < high
    assert high - low > 4 * (inner_high - inner_low) > 0
    assert f"{low:.1%} to {high:.1%}" in str(small.report)


def test_answers_that_all_save_alike_show_no_interval():
    trainer = VocabXTokenizerTrainer(toys.tokenizer())
    chats = [toys.chat(f"Is file {i} there?", "The file is not in the list of options.") for i in range(72)]
    trainer.train_from_iterator(chats[:60], eval_data=chats[60:])
    assert saving(trainer.report.tokens["fields"]["assistant"]) > 0.5
    assert "interval" not in str(trainer.report)


def test_analyze_leads_with_the_saving_what_is_left_and_one_step(vocabx, base_folder, tmp_path):
    generator, words = random.Random(0), sorted(set(re.findall(r" [a-z]{4,}", " ".join(toys.prose()))))
    for largest, step, write in (
        ("prose", "add examples", lambda i: f"So it is that{''.join(generator.sample(words, 9))}."),
        ("copied values", "copy less", lambda i: json.dumps({"the_order": f"{i * 7919}-{i * 104729}"})),
    ):
        rows = [toys.chat(f"Order {i * 7919}-{i * 104729}", write(i)) for i in range(300)]
        data = toys.write_examples(tmp_path / "d.jsonl", rows)
        first, second, third = vocabx("analyze", "--model", base_folder, "--data", data)[1].splitlines()[:3]
        assert re.match(r"The answers take \d+% fewer tokens", first)
        assert re.match(rf"The tokens that are left are \d+% {largest}", second)
        assert step in third


def test_no_number_that_the_model_works_out_is_fused():
    generator = random.Random(0)
    pairs = [(f"Sum {i}", f"So row{i % 2} of part {i} comes to {generator.randint(1, 40)} in all") for i in range(600)]
    new, _ = learn(pairs, "llama", protect="none")
    tokens = split_text(new, "So row1 of part 5 comes to 17 in all")
    assert all(token.isdigit() for token in tokens if "7" in token or "5" in token)
    assert any("row1 of" in token for token in tokens)
