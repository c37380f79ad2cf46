import json
import random

import pytest
import regex
import toys

from vocabx_hf import VocabXTokenizerTrainer
from vocabx_hf.corpus.documents import Document
from vocabx_hf.protection.answer_formats import AnswerScanner
from vocabx_hf.protection.free_text import free_spans, prose_among
from vocabx_hf.tokenizer.checks import split_text

KINDS = {"mood": "decision", "who": "copy", "why": "free"}


@pytest.mark.parametrize(
    ("answer", "free"),
    [
        ('{"mood": "glad", "why": "It is warm."}', ["It is warm."]),
        ('```json\n{\n  "all": [\n    {\n      "mood": "glad",\n      "who": null\n    }\n  ]\n}\n```', []),
        ('<think>\nSo, glad.\n</think>\n{"mood": "glad"}', ["So, glad.\n"]),
        ("<mood>glad</mood>\n<why>暖かい</why>", ["暖かい"]),
        ("Findings:\nmood: glad\nwhy: It is warm.", ["It is warm."]),
        ("Note: it is warm.\nAnd dry.", ["Note: it is warm.\n", "And dry."]),
    ],
)
def test_free_text_is_what_is_neither_structure_nor_a_known_value(answer, free):
    document = Document((("user", "How <end> is it?"), ("assistant", answer + "<end>")))
    (spans,) = free_spans([document], KINDS, AnswerScanner(regex.compile("<end>")))
    assert [document.text[start:end] for start, end in sorted(spans)] == free


def test_a_line_in_most_answers_is_structure():
    answers = [f"Here is my view.\nIt is warm in room {i}.\n" + "So long." * (i < 4) for i in range(10)]
    documents = [Document((("user", "How is it?"), ("assistant", answer))) for answer in answers]
    spans = free_spans(documents, KINDS, AnswerScanner(regex.compile("<end>")))[0]
    assert [documents[0].text[start:end] for start, end in spans] == ["It is warm in room 0.\n", "So long."]


def prose(generator, *phrases):
    words = ["".join(generator.choices("aeioubdklmnrst", k=6)) for _ in range(12)]
    return " ".join(words[:1] + generator.sample([*words[1:], *phrases], 11 + len(phrases)))


@pytest.mark.parametrize("style", ["qwen", "gemma"])
def test_safe_fuses_the_envelope_and_only_what_free_text_can_teach(style):
    generator, rows = random.Random(0), []
    for i in range(90):
        reason = prose(generator, *["of the"] * 6, *["4711"] * 6, *["to a"] * (i % 2))
        answer = json.dumps({"mood": ("glad", "sad")[i % 2], "why": reason})
        rows.append(toys.chat(prose(generator, *["to a"] * 9), answer))
    base = toys.tokenizer(style)
    safe, most = (VocabXTokenizerTrainer(base, preset=preset).train_from_iterator(rows) for preset in ("safe", "max"))

    assert split_text(safe, '{"mood": "sad", "why": "xyz')[:3] == ['{"mood": "', "sad", '", "why": "']
    assert " of the" in split_text(safe, "x of the x")
    for text in ("x to a x", "x 4711 x"):
        assert split_text(safe, text) == split_text(base, text) != split_text(most, text)


def trained_on(answers, **options):
    rows = [toys.chat(f"Question {i}", answer) for i, answer in enumerate(answers)]
    return VocabXTokenizerTrainer(toys.tokenizer(), protect="none", **options).train_from_iterator(rows)


def test_phrases_that_start_alike_fuse_by_default():
    generator = random.Random(0)
    new = trained_on([prose(generator, *["of the", "in a", "in the"] * 4) for _ in range(120)])
    assert [split_text(new, f"x {phrase} x")[1] for phrase in ("of the", "in a")] == [" of the", " in a"]


def test_formulaic_answers_fuse_across_their_choices():
    generator = random.Random(0)
    clauses = [f"and the {name} of the file is not in the list" for name in ("name", "type", "value")]
    answers = [" ".join(generator.choices(clauses, k=6)) for _ in range(200)]
    new = trained_on(answers)
    pieces = {piece for answer in answers for piece in split_text(new, answer)}
    assert any(regex.search("the (name|type|value) of", piece) for piece in pieces)


def test_in_plain_text_a_comment_is_prose_and_the_code_around_it_is_not():
    document = Document((("text", "x = f(y)\n# This adds the two.\nreturn x + y\n"),))
    spans = prose_among(document, [(0, len(document.text))])
    assert [document.text[start:end] for start, end in spans] == ["# This adds the two.\n"]


def test_on_given_answers_phrases_that_start_alike_do_not_fuse():
    generator = random.Random(0)
    answers = [prose(generator, *["in a", "in the"] * 4) + " we said so." for _ in range(120)]
    new = trained_on(answers, own_answers=False)
    assert [split_text(new, f"x {phrase} x")[1] for phrase in ("in a", "in the")] == [" in", " in"]


def test_on_given_answers_a_word_of_escaped_letters_fuses_and_a_phrase_does_not():
    generator = random.Random(0)
    words = ["заказ", "уже", "пути", "завтра", "платёж", "банком", "снова", "позже"]
    answers = [json.dumps({"why": " ".join(generator.choices(words, k=12)) + "."}) for _ in range(120)]
    new = trained_on(answers, own_answers=False)
    pieces = [piece for answer in answers for piece in split_text(new, answer)]
    assert len(pieces) < 4 * 12 * len(answers)  # Without macros, each letter takes several.
    assert not [piece for piece in pieces if regex.search(r"\\u\w{4} \\u", piece)]
