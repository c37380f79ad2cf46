import pytest
import toys

from vocabx_hf import VocabXTokenizerTrainer
from vocabx_hf.corpus.documents import Document, DocumentStore
from vocabx_hf.tokenizer.base import BaseBpe
from vocabx_hf.vocabulary.token_counts import BaseEncoder, count_tokens


@pytest.mark.parametrize(("style", "bytes_ahead"), [("qwen", 10**6), ("gemma", 10**6), ("qwen", 3_000)])
def test_plain_text_is_counted_as_any_other_field_is_and_never_truncated(style, bytes_ahead, monkeypatch):
    monkeypatch.setattr("vocabx_hf.vocabulary.token_counts._BATCH_BYTES", bytes_ahead // 3)
    monkeypatch.setattr("vocabx_hf.vocabulary.token_counts._AHEAD_BYTES", bytes_ahead)
    base, texts = toys.tokenizer(style), toys.texts(toys.tickets())
    new = VocabXTokenizerTrainer(base, preset="max").train_from_iterator(texts[20:])
    kinds = {i: "any" for token, i in new.get_vocab().items() if token not in base.vocab}
    texts = [*texts[:20], "", f"ünknown 語\n\n\t{base.eos_token} {texts[0]}"]
    n_before = sum(len(base.tokenize(text)) for text in texts)
    base.backend_tokenizer.enable_truncation(5)

    def count(field):
        documents = DocumentStore.of(Document(((field, text),)) for text in texts)
        with BaseEncoder(documents, BaseBpe(base.backend_tokenizer)) as baseline:
            tally = count_tokens(baseline, new.backend_tokenizer, kinds)
        return tally.before[field], tally.after[field], tally.saved[field, "any"]

    assert count("text") == count("user")
    assert count("text")[0] == n_before > count("text")[2] > n_before / 2
