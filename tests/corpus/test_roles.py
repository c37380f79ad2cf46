"""Text that a script has rendered already gets its prompts and answers back."""

import json
import random

import pytest
import toys

from vocabx_hf import VocabXError, VocabXTokenizerTrainer

LAYOUTS = {
    "Alpaca": "Below is a request from Kestrel Savings.\n\n### Instruction:\n{}\n\n### Response:\n",
    "German": "### Frage von Kestrel Savings:\n{}\n\n### Antwort:\n",
    "labels": "Question for Kestrel Savings: {}\nAnswer:",
    "the template": "<|im_start|>user\nTo Kestrel Savings: {}<|im_end|>\n<|im_start|>assistant\n",
    "another template": "[INST] To Kestrel Savings: {} [/INST]",
    "an arrow": "To Kestrel Savings, {} ->",
}


def examples(layout):
    rng, space = random.Random(0), " " * (not layout.endswith("\n"))
    answers = (json.dumps({"team": rng.choice(["Billingdesk", "Shippingdesk"]), "open": True}) for _ in range(120))
    return [(layout.format(f"order {i} is late."), space + answer) for i, answer in enumerate(answers)]


def learn(layout, **options):
    trainer = VocabXTokenizerTrainer(toys.tokenizer(), **options)
    return trainer.train_from_iterator([{"text": "".join(pair)} for pair in examples(layout)]), trainer.report


def assert_has_roles(layout, new, report):
    for prompt, answer in examples(layout)[:5]:
        served = new.encode(prompt)
        assert new.encode(prompt + answer)[: len(served)] == served
    assert not any("Kestrel" in token.text or "is late" in token.text for token in report.new_tokens)
    assert {key["key"]: key["kind"] for key in report.protected["keys"]}["team"] == "decision"
    assert report.tokens["fields"]["assistant"]["after"] < report.tokens["fields"]["assistant"]["before"] / 2


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_answer_is_found_and_a_served_prompt_ends_between_two_tokens(name):
    assert_has_roles(LAYOUTS[name], *learn(LAYOUTS[name]))


def test_a_marker_that_nothing_would_find_can_be_given():
    layout = "To Kestrel Savings, {} and so we write"
    assert "text" in learn(layout)[1].tokens["fields"]
    assert_has_roles(layout, *learn(layout, response_marker="so we write"))
    with pytest.raises(VocabXError, match="lack the response_marker"):
        learn(layout, response_marker="### Response:")


def test_a_guess_is_named_and_an_empty_marker_leaves_the_text_plain():
    assert any("### Antwort" in warning for warning in learn(LAYOUTS["German"])[1].warnings)
    assert list(learn(LAYOUTS["German"], response_marker="")[1].tokens["fields"]) == ["text"]
