"""Build, read the tokens, veto some, then train with exactly that."""

import json

import pytest
import toys
from trainers import config, sft
from transformers import AutoTokenizer

from vocabx_hf import VocabXCallback, VocabXConfig, VocabXError, VocabXTokenizerTrainer
from vocabx_hf.publish.verify import assert_valid
from vocabx_hf.registry import METHODS
from vocabx_hf.tokenizer.loading import stored_report


def new_texts(style="qwen", **options):
    base = toys.tokenizer(style)
    known = base.get_vocab()
    new = VocabXTokenizerTrainer(base, **options).train_from_iterator(toys.tickets())
    return [new.decode([i]) for token, i in new.get_vocab().items() if token not in known]


@pytest.mark.parametrize("style", ["qwen", "gemma"])
@pytest.mark.parametrize("method", METHODS)
def test_no_new_token_holds_an_excluded_string(method, style):
    options, vetoed = {"method": method, "preset": "max", "protect": "auto"}, ["ustom", "illing"]
    assert all(any(string in text for text in new_texts(style, **options)) for string in vetoed)
    texts = new_texts(style, exclude=vetoed, **options)
    assert len(texts) > 20
    assert not [text for text in texts for string in vetoed if string in text]


def test_the_text_around_an_excluded_string_is_still_fused():
    assert any("would like us to" in text for text in new_texts(preset="max", exclude=["customer would"]))


def test_a_built_vocabulary_is_trained_as_it_is(vocabx, base_folder, data_file, tmp_path):
    job, built = ["--model", base_folder, "--data", data_file], tmp_path / "built"
    assert vocabx("build", *job, "-o", built, "--exclude", "priority", "--exclude", "Billing")[0] == 0
    assert not any(
        "priority" in token.text or "Billing" in token.text for token in stored_report(str(built)).new_tokens
    )
    assert "Billing" not in json.dumps(stored_report(str(built)).to_dict())

    assert vocabx("adapt", *job, "--vocabulary", built, "-o", tmp_path / "adapted")[0] == 0
    callback = VocabXCallback(VocabXConfig(vocabulary=built))
    sft(str(base_folder), None, toys.tickets(9, seed=3), config(tmp_path / "called"), callbacks=[callback]).train()
    for name in ("adapted", "called"):
        assert (tmp_path / name / "tokenizer.json").read_bytes() == (built / "tokenizer.json").read_bytes()
        assert AutoTokenizer.from_pretrained(tmp_path / name).chat_template == toys.TEMPLATE
        assert_valid(tmp_path / name)


@pytest.mark.parametrize(
    ("base", "options", "message"),
    [
        (toys.tokenizer("smol"), {}, "another base"),
        (toys.tokenizer("gemma"), {}, "another base"),
        (toys.tokenizer("llama", template=toys.TEMPLATE + "."), {}, "another chat template"),
        (toys.tokenizer("llama"), {"exclude": ["queue"]}, "Build it again with --exclude"),
        (toys.tokenizer("llama"), {"vocab_size": 512}, "vocab_size would have no effect"),
        (toys.tokenizer("llama"), {"vocabulary": "./nowhere"}, "holds no vocabx tokenizer"),
        (toys.tokenizer("llama"), {"exclude": [""]}, "none of them empty"),
    ],
)
def test_a_vocabulary_that_does_not_fit_is_refused(base, options, message, adapted_folder):
    with pytest.raises(VocabXError, match=message):
        VocabXTokenizerTrainer(base, **{"vocabulary": adapted_folder} | options).train_from_iterator(toys.tickets())
