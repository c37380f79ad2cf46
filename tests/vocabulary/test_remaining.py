"""The range that `vocabx analyze` gives for a trained model's saving."""

from types import SimpleNamespace

from vocabx_hf.vocabulary.remaining import advise


def trained_saving(remaining, own_answers=None):
    answers = {"before": 100, "after": 80}
    tokens = {"remaining": remaining, "fields": {"assistant": answers}, "requests": 10, "data": "held-out"}
    report = SimpleNamespace(tokens=tokens, options={"own_answers": own_answers}, data={"learnt_from": 1000})
    return advise(report, min_examples=10)["trained_saving"]


def test_a_model_that_rewords_the_prose_may_save_less_or_more_than_the_data_does():
    least, most = trained_saving({"prose": 0.6, "copied values": 0.4})
    assert 0 < least < 0.2 < most < 1


def test_answers_that_are_trained_on_as_given_save_about_what_was_measured():
    assert trained_saving({"prose": 0.6, "copied values": 0.4}, own_answers=False) == [0.16, 0.24]
    assert trained_saving({"copied values": 1.0}) == [0.16, 0.24]
