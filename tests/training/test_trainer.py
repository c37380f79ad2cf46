import json
import random
import subprocess
import sys
from collections import Counter

import pytest
import toys
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from vocabx_hf import Prices, VocabXError, VocabXTokenizerTrainer
from vocabx_hf.corpus.examples import shapes as examples
from vocabx_hf.corpus.rendering.render import Renderer
from vocabx_hf.options import PRESETS


def train(rows, base=None, eval_data=None, **options):
    trainer = VocabXTokenizerTrainer(base or toys.tokenizer(), **options)
    return trainer.train_from_iterator(rows, eval_data=eval_data), trainer.report


def test_raising_the_price_of_answers_moves_rows_from_prompt_phrases_to_answer_phrases():
    generator = random.Random(0)
    asked, answered = (
        [" ".join("".join(generator.choices(letters, k=6)) for _ in range(n_words)) for _ in range(4)]
        for letters, n_words in (("zqj", 4), ("xvk", 2))
    )
    rows = [toys.chat(f"{i}: {asked[i % 4]}", f"{answered[i % 4]}: {i}", system="") for i in range(160)]

    def n_answer_macros(price):
        _, report = train(rows, prices=Prices(assistant=price), max_macros=4, max_subwords=0, preset="max")
        assert len(report.new_tokens) == 4
        return sum(any(phrase in token.text for phrase in answered) for token in report.new_tokens)

    assert (n_answer_macros(1), n_answer_macros(7.4)) == (0, 4)


def test_each_miner_and_the_subword_layer_contribute():
    generator = random.Random(0)

    def noise():
        return "".join(generator.choices("bcdfghlmnprst", k=7))

    rows = [
        f"{noise()} {toys.NEW_WORD} {noise()} as a matter of fact {noise()}. Nothing else is promised here. {noise()}\n"
        f"Terms and Conditions\n{noise()}(**kwargs): {{[{noise()} {noise()}qz{noise()}"
        for _ in range(400)
    ]
    _, report = train(rows)
    kinds = {token.text.strip(): token.kind for token in report.new_tokens}
    assert kinds[toys.NEW_WORD] == "word"
    assert kinds["as a matter of fact"] == "expression"
    assert kinds["(**kwargs): {["] == "structure"
    assert kinds["qz"] == "subword"
    whole = [f"Terms and Conditions\n{i}" for i in range(100, 140)] + [
        f"Nothing is promised here.{i}" for i in range(40)
    ]
    assert {"line", "sentence"} <= {token.kind for token in train(whole, protect="none")[1].new_tokens}


@pytest.mark.parametrize(("max_macros", "max_subwords"), [(0, 30), (30, 0), (7, 5)])
def test_each_layer_keeps_to_its_own_budget(max_macros, max_subwords):
    rows = toys.texts(toys.tickets())
    _, report = train(rows, preset="max", max_macros=max_macros, max_subwords=max_subwords)
    n_subwords = report.rows["new"]["subword"]
    assert (len(report.new_tokens) - n_subwords, n_subwords) == (max_macros, max_subwords)


def test_safe_admits_only_tokens_that_enough_rows_use_in_the_end():
    rows = toys.texts(toys.tickets(200)) + toys.prose()
    new, report = train(rows, eval_data=["Another row."])
    n_rows = Counter(token for text in set(rows) for token in set(new.tokenize(text)))
    added = new.get_vocab().keys() - toys.tokenizer().get_vocab().keys()
    assert len(added) == len(report.new_tokens) > 20
    assert min(n_rows[token] for token in added) >= PRESETS["safe"].min_examples


def test_a_tokenizers_tokenizer_comes_back_as_one_from_a_one_shot_iterator_of_batches():
    texts = toys.texts(toys.tickets())
    base = toys.tokenizer().backend_tokenizer
    before = base.to_str()
    new = VocabXTokenizerTrainer(base).train_from_iterator(iter([texts[:50], texts[50:]]), length=120)
    assert isinstance(new, Tokenizer)
    assert new.get_vocab() == train(texts)[0].get_vocab()
    assert base.to_str() == before


def test_chat_rows_with_a_tokenizers_tokenizer_take_a_template():
    new, _ = train(toys.tickets(), toys.tokenizer().backend_tokenizer, chat_template=toys.TEMPLATE)
    assert len(new.encode('{"queue": "').ids) == 1


def test_fields_are_told_apart():
    call = {"function": {"name": "find", "arguments": {}}}
    turns = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Yes?"), ("tool", "42"), ("assistant", "")]
    messages = [{"role": role, "content": content} for role, content in turns]
    messages[-1]["tool_calls"] = [call]
    tools = [{"name": "find"}]

    def fields(row):
        parts = Renderer(toys.tokenizer()).render(*toys.parsed([row])).parts
        return {name: "".join(text for field, text in parts if field == name) for name, _ in parts}

    whole = fields({"messages": messages, "tools": tools})
    assert whole["assistant"] == f"Yes?<|im_end|>{json.dumps(call['function'])}<|im_end|>"
    assert "Be brief." in whole["system"]
    assert whole["user"].startswith("Hi")
    assert '{"name": "find"}' in whole["tool"]
    assert "42" in whole["tool"]
    assert "Yes?" in fields({"prompt": messages[:-1], "completion": messages[-1:]})["user"]


def test_duplicates_do_not_make_a_phrase_common_or_stand_on_both_sides():
    rows = toys.tickets(100)
    repeated = toys.chat("An unusual remark indeed", "Quite so")
    _, report = train(rows + [repeated] * 200, eval_data=[repeated, *toys.tickets(5, seed=1)])
    assert not any("Quite so" in token.text for token in report.new_tokens)
    assert (report.data["duplicates"], report.data["held_out"]) == (199, 5)


def test_a_small_corpus_holds_out_a_fifth_and_the_report_says_when_nothing_is():
    assert train(toys.tickets(149))[1].data["held_out"] == 29
    _, report = train(toys.tickets(40))
    assert report.tokens["data"] == "40 training examples"
    assert "No example was held out" in report.warnings[0]


def test_the_report_counts_what_the_tokenizers_give():
    base, held_out = toys.tokenizer(), toys.tickets(20, seed=1)
    new, report = train(toys.tickets(), base, held_out)
    for side, tokenizer in (("before", base), ("after", new)):
        texts = [tokenizer.apply_chat_template(row["messages"], tokenize=False) for row in held_out]
        assert report.tokens["total"][side] == sum(len(tokenizer.tokenize(text)) for text in texts)
        n_answer = sum(len(tokenizer.tokenize(row["messages"][-1]["content"])) + 1 for row in held_out)
        assert report.tokens["fields"]["assistant"][side] == n_answer
    cost = report.cost["per_1000_requests"]
    assert sum(report.sources["points"].values()) == pytest.approx(1 - cost["after"] / cost["before"], abs=1e-3)
    assert report.cost["fixed_system_saving_per_1000_requests"] > 0


def test_auto_size_keeps_fewer_rows_the_dearer_the_head_is():
    def n_rows(n_layers):
        config = toys.settings(toys.tokenizer(), num_hidden_layers=n_layers)
        return len(train(toys.prose(), vocab_size="auto", preset="max", model_config=config)[0])

    assert n_rows(1) < n_rows(30)


def test_method_none_keeps_the_base_vocabulary():
    assert train(toys.tickets(), method="none")[0].get_vocab() == toys.tokenizer().get_vocab()


@pytest.mark.parametrize("style", toys.STYLES)
@pytest.mark.parametrize(
    "text", [r"a+b (c|d) [^e]* \f{2} $", "half \ud83d a pair", "say <|im_end|> now", "-" * 3000, "x"]
)
def test_hostile_text_does_not_break_the_pattern(style, text):
    base = toys.tokenizer(style)
    new, report = train([f"{i}{text}" for i in range(30)], base)
    clean = text.replace("\ud83d", "\ufffd")
    assert new.decode(new.encode(clean, add_special_tokens=False)) == clean
    assert not any("<|im_end|>" in token.text for token in report.new_tokens)
    assert new.tokenize(clean).count("<|im_end|>") == base.tokenize(clean).count("<|im_end|>")


def test_one_long_document_is_enough_to_learn_from():
    _, report = train(["\n\n".join(toys.prose())], preset="max")
    assert report.tokens["total"]["after"] < 0.9 * report.tokens["total"]["before"]


def test_the_smallest_ceiling_that_the_error_names_works():
    assert len(train(toys.prose(), vocab_size=260)[0]) == 260


def never_read():
    raise AssertionError("The data was read before the mistake was noticed.")
    yield


@pytest.mark.parametrize(
    ("rows", "keywords", "message"),
    [
        ([], {}, "empty"),
        (["", " "], {}, "empty"),
        ("some text", {}, "single str"),
        ([{"question": "?"}], {}, "Example 1 .* no known shape"),
        (never_read, {"vocab_size": 200}, "vocab_size=200 is below the 260 .* Pass vocab_size=260"),
        (never_read, {"base": Tokenizer(models.WordLevel({"a": 0}, "a"))}, "WordLevel, not BPE"),
        (never_read, {"vocabsize": 1}, "Did you mean 'vocab_size'"),
        (never_read, {"preset": "fast"}, "safe, distill, max"),
        (never_read, {"max_macros": -1}, "whole number"),
        (never_read, {"protect": {"a": "keep"}}, "decision, copy"),
        (never_read, {"vocab_size": "auto"}, "config.json"),
        (toys.tickets(3), {"base": toys.tokenizer(template=None)}, "no chat template"),
        (toys.tickets(9), {"protect": {"Queue": "decision"}}, "Keys found: 'queue'"),
    ],
)
def test_a_mistake_gets_an_error_that_names_it(rows, keywords, message):
    with pytest.raises(VocabXError, match=message):
        train(rows() if callable(rows) else rows, **keywords)


def test_importing_the_package_and_its_command_loads_nothing_heavy():
    code = "import sys, vocabx_hf.cli; print({'torch', 'transformers', 'numba'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_only_the_ratios_of_prices_matter():
    small, large = (Prices(unit, unit, unit, 8 * unit) for unit in (2**-10, 2**10))
    vocabularies = [train(toys.tickets(), prices=prices, vocab_size=512)[0].get_vocab() for prices in (small, large)]
    assert vocabularies[0] == vocabularies[1]


@pytest.mark.parametrize("text", ["jo@example.org", "<|im_end|>"])
def test_data_with_nothing_to_learn_from_gives_a_working_tokenizer_and_a_warning(text):
    new, report = train([text])
    assert new.decode(new.encode("Hello")) == "Hello"
    assert any("saves under 1%" in warning for warning in report.warnings)


def test_rows_that_spell_a_special_token_are_counted_in_a_warning():
    _, report = train([*toys.tickets(9), toys.chat("Say <|im_end|> twice: <|im_end|>", "No"), "<s> opens"])
    assert any(warning.startswith("Examples whose own text spells a special token: 2.") for warning in report.warnings)
    assert not any("special token" in warning for warning in train(toys.tickets(9))[1].warnings)


def test_the_order_of_the_rows_does_not_matter():
    assert train(toys.prose(), preset="max")[0].get_vocab() == train(toys.prose()[::-1], preset="max")[0].get_vocab()


def test_max_learns_phrases_inside_clauses_without_spaces():
    generator = random.Random(0)
    rows = [f"{a}软件包(1)管理{b}。" for a, b in (generator.sample("天地人日月水火山川田", 2) for _ in range(300))]
    new, _ = train(rows, preset="max")
    assert len(new.tokenize("软件包(1)管理")) == 1
    assert new.tokenize("鱼鸟软件包(1)管理")[-1:] == new.tokenize("软件包(1)管理")


def test_max_finds_a_new_word_inside_a_longer_one():
    new, _ = train([f"{i} stringvalue, {i}" for i in range(40)], preset="max", max_subwords=0)
    assert toys.tokenizer().tokenize(" stringvalue") == ["Ġstring", "value"]
    assert new.tokenize(" stringvaluez") == ["Ġstringvalue", "z"]


def test_max_keeps_the_bases_words_in_scripts_without_spaces():
    learner = toys.tokenizer().backend_tokenizer
    bpe = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False)
    learner.train_from_iterator(["系统\n网络\n文件\n" * 50, *toys.prose()[:20]], bpe)
    base = Tokenizer.from_str(json.dumps(json.loads(learner.to_str()) | {"added_tokens": []}))
    trainer = VocabXTokenizerTrainer(base, preset="max", vocab_size=4096)
    new = trainer.train_from_iterator(f"{chr(0x5000 + i)}系统{chr(0x6000 + i)}" for i in range(40))
    assert [new.decode([i]) for i in new.encode("网络系统文件").ids] == ["网络", "系统", "文件"]
    assert (trainer.report.tokens["encoder"], new.get_vocab_size() % 64) == ("words", 0)


def test_a_huge_row_is_measured_in_parts(monkeypatch):
    rows, held_out = toys.tickets(), [*toys.tickets(1, seed=1), "\n\n".join(toys.prose()[:40])]

    def counts():
        trainer = VocabXTokenizerTrainer(toys.tokenizer())
        trainer.train_from_iterator(rows, eval_data=held_out)
        return trainer.report.tokens

    whole = counts()
    monkeypatch.setattr("vocabx_hf.vocabulary.token_counts._BATCH_BYTES", 1000)
    parts = counts()
    assert parts["requests"] == 2
    assert parts["fields"]["assistant"] == whole["fields"]["assistant"]
    assert parts["total"] == pytest.approx(whole["total"], rel=0.02)


def test_each_answer_of_a_long_chat_is_found():
    turns = [{"role": role, "content": f"{role} {i}"} for i in range(60) for role in ("user", "assistant")]
    parts = Renderer(toys.tokenizer()).render(*toys.parsed([{"messages": turns}])).parts
    assert [text for field, text in parts if field == "assistant"] == [f"assistant {i}<|im_end|>" for i in range(60)]


def test_a_row_past_the_limits_is_refused():
    nested = "deep"
    for _ in range(examples.MAX_NESTING):
        nested = [nested]
    with pytest.raises(VocabXError, match=r"Example 2 .* more than 100 levels"):
        train(["Fine.", {**toys.tickets(1)[0], "tools": [nested]}])
    with pytest.raises(VocabXError, match=r"Example 1 .* over 64,000,000 characters"):
        train(["x" * (examples.MAX_EXAMPLE_CHARACTERS + 1)])
