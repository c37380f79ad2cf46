"""How well a model's answers are written. None of it shares code with the product."""

import json
import re
import string
from collections import defaultdict
from statistics import fmean
from typing import NamedTuple

from benchmarks import tasks

# Shorter phrases recur in sound prose.
REPEATED_WORDS = 4
# A word that starts here has a capital whether it is a name or not.
SENTENCE_START = re.compile(r"""(?:^|[.!?]["')]*\s|\n)["'(\s]*""")


class Answer(NamedTuple):
    text: str
    n_tokens: int
    """As generated, with the token that stopped it."""
    stopped: bool


def summarize(task, examples, answers, base_tokenizer, training=()):
    """Every measure of one model's answers. Scores and shares are out of 100.

    `tokens`, `length` and `variety` leave out the answers that do not stop, whose length is only that of the limit.
    """
    trained_functions = tasks.called_functions(training)
    scores = defaultdict(list)
    repeating = []
    inventing = []
    for example, answer in zip(examples, answers, strict=True):
        reference = tasks.reference(example)
        wording = tasks.wording(task, answer.text)
        for measure, is_right in tasks.correctness(task, example, answer, trained_functions).items():
            scores[measure].append(100 * is_right)
        scores["chrF"].append(chrf(wording, tasks.wording(task, reference)))
        repeating.append(repeats_a_phrase(wording))
        inventing.append(bool(invented_values(wording, f"{_prompt_of(example)}\n{reference}")))

    stopped = [answer for answer in answers if answer.stopped]
    return {
        "answers": len(answers),
        "scores": {measure: _mean(each) for measure, each in scores.items()},
        "repeats": _percent(repeating),
        "invented": _percent(inventing),
        "runaways": _percent([not answer.stopped for answer in answers]),
        "malformed": _malformed(examples, answers),
        "tokens": _mean([answer.n_tokens for answer in stopped]),
        # The 1 is the token that stops an answer.
        "length": _mean([len(base_tokenizer.tokenize(answer.text)) + 1 for answer in stopped]),
        "variety": variety([answer.text for answer in stopped]),
        # For the intervals. As text, a measure takes one line of the file.
        "by_example": {measure: " ".join(f"{score:.0f}" for score in each) for measure, each in scores.items()},
    }


def chrf(text, reference):
    from sacrebleu import CHRF

    return CHRF().sentence_score(text, [reference]).score


def repeats_a_phrase(text):
    """Whether the text says some four words in a row twice, whatever their case and punctuation."""
    words = [word.strip(string.punctuation) for word in text.casefold().split()]
    phrases = _ngrams([word for word in words if word], REPEATED_WORDS)
    return len(set(phrases)) < len(phrases)


def invented_values(text, source):
    """The names and numbers of `text` that `source` lacks. A name is a word with a capital, inside a sentence."""
    sentence_starts = {match.end() for match in SENTENCE_START.finditer(text)}
    inner_words = [match[0] for match in re.finditer(r"[^\W\d_]+", text) if match.start() not in sentence_starts]
    names = {word.casefold() for word in inner_words if word[0].isupper() and word != "I"}
    known_words = set(re.findall(r"[^\W\d_]+", source.casefold()))
    return (names - known_words) | (_numbers(text) - _numbers(source))


def variety(texts):
    """The share of the texts' word trigrams that are distinct."""
    trigrams = [trigram for text in texts for trigram in _ngrams(text.split(), 3)]
    return round(100 * len(set(trigrams)) / len(trigrams), 2) if trigrams else None


def _malformed(examples, answers):
    """Of the answers that stop and should be a JSON object, the share that do not parse to one with its keys."""
    expected = (_json_keys(tasks.reference(example)) for example in examples)
    pairs = zip(expected, answers, strict=True)
    return _percent([_json_keys(answer.text) != keys for keys, answer in pairs if keys and answer.stopped])


def _json_keys(text):
    parsed = tasks.parsed_json(text)
    return set(parsed) if isinstance(parsed, dict) else None


def _prompt_of(example):
    texts = [message["content"] for message in example["prompt"]]
    if "tools" in example:
        texts.append(json.dumps(example["tools"], ensure_ascii=False))
    return "\n".join(texts)


def _numbers(text):
    """By value, so that 1,200 is 1200.00."""
    return {float(number.replace(",", "")) for number in re.findall(tasks.NUMBER, text)}


def _ngrams(words, n):
    return [tuple(words[start : start + n]) for start in range(len(words) - n + 1)]


def _mean(values):
    return round(fmean(values), 3) if values else None


def _percent(flags):
    return _mean([100 * flag for flag in flags])
