"""Score a trained model on held-out examples, for the report."""

from collections.abc import Sequence
from statistics import fmean

from vocabx_hf.corpus.examples import Example, PlainText
from vocabx_hf.corpus.rendering.render import Renderer
from vocabx_hf.hints import FastTokenizer, Model, Processor
from vocabx_hf.measure.generation import LengthLimit, bits_per_byte, generate_answers
from vocabx_hf.measure.metrics import is_partly_right
from vocabx_hf.measure.scoring import Answer, score
from vocabx_hf.report import Report, sections
from vocabx_hf.tokenizer.loading import tokenizer_of

_MIN_STOPPED = 0.98
_MAX_SPELT_OUT = 0.1


def measure_quality(
    model: Model, processor: Processor, examples: Sequence[Example], report: Report, limit: LengthLimit | None = None
) -> tuple[sections.Quality, list[Answer]]:
    """The report's section, and the model's answer at each turn."""
    tokenizer = tokenizer_of(processor)
    turns = [turn for example in examples for turn in example.turns()]
    texts = [example for example in examples if isinstance(example, PlainText)]
    answers = generate_answers(model, processor, turns, limit or LengthLimit.of(tokenizer, turns))
    quality: sections.Quality = {
        "basis": "measured",
        "data": f"{len(examples):,} evaluation examples",
        "control": None,
        "bits_per_byte": round(bits_per_byte(model, processor, [*turns, *texts]), 4),
    }
    if answers:
        quality = {**quality, **score(answers, report.decision_keys)}
        quality["partly_right"] = round(fmean(map(is_partly_right, answers)), 4)
        _add_token_use(quality, answers, tokenizer, {token.text for token in report.new_tokens})
        quality["warnings"] = _warnings(quality["stopped"] or 0, quality["spelt_out"])
    return quality, answers


def examples_within(examples: Sequence[Example], processor: Processor, max_length: int | None) -> list[Example]:
    """Without the chats that training would have cut short. Plain text is scored in windows, so all of it stays."""
    tokenizer = tokenizer_of(processor)
    documents = map(Renderer(tokenizer).render, examples)
    return [
        example
        for example, document in zip(examples, documents, strict=True)
        if document.is_plain or not max_length or len(tokenizer.encode(document.text, verbose=False)) <= max_length
    ]


def _add_token_use(
    quality: sections.Quality, answers: Sequence[Answer], tokenizer: FastTokenizer, new_texts: set[str]
) -> None:
    pieces = [tokenizer.decode([i]) for answer in answers for i in answer.ids[: len(answer.ids) - answer.stopped]]
    n_shortest = sum(len(tokenizer.tokenize(answer.text)) for answer in answers)
    n_characters = sum(map(len, pieces))
    n_in_new_tokens = sum(len(piece) for piece in pieces if piece in new_texts)
    quality["generated_tokens_per_answer"] = round(fmean(len(answer.ids) for answer in answers), 2)
    quality["text_in_new_tokens"] = round(n_in_new_tokens / (n_characters or 1), 4)
    quality["spelt_out"] = round(max(1 - n_shortest / len(pieces), 0), 4) if pieces else 0


def _warnings(stopped: float, spelt_out: float) -> list[str]:
    warnings = []
    if stopped < _MIN_STOPPED:
        warnings.append(
            f"The model failed to stop in {1 - stopped:.0%} of its answers. Train it for longer, and "
            "check that the end-of-turn token is in the loss."
        )
    if spelt_out > _MAX_SPELT_OUT:
        warnings.append(
            f"The model spells macros out: {spelt_out:.0%} of the tokens that it writes are more than "
            "its text needs. Train it for longer or at a higher learning rate."
        )
    return warnings
