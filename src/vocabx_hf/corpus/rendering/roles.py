"""Find the prompts and the answers again in text that was rendered beforehand, as a `formatting_func` gives it.

A wrong guess is harmless. Every marker up to the chosen one gets a forced boundary, so a served prompt ends between
two tokens whichever is the real one, and text that is taken for a prompt only goes without new tokens.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from statistics import fmean, median

import regex

from vocabx_hf.corpus.examples import Example, Exchange, PlainText, Transcript
from vocabx_hf.corpus.rendering.render import Renderer
from vocabx_hf.errors import VocabXError
from vocabx_hf.report import visible

# A marker that nearly every example has shows in this many.
_N_SAMPLED = 200
_NEARLY_ALL = 0.9
# A few texts may share a heading by chance.
_MIN_TEXTS = 10
# Longer texts are documents, and their headings are no markers unless they name an answer.
_MAX_CHARACTERS = 4_000
_LABEL = r"\p{L}[\p{L}\p{M} ]{0,24}+"
_MARKER = regex.compile(
    rf"""(?:
        ^(?:\#{{1,4}}\ ?|\*\*)?{_LABEL}[:：]\**   # `### Response:`
      | (?<=\ )\p{{Lu}}\p{{L}}{{0,12}}+:           # `Answer:`, inside a line
      | ^\#{{2,4}}(?:\ {_LABEL})?$                 # `###`, or a heading
      | <\|?\w{{1,20}}\|?>(?:\p{{L}}{{1,12}}$)?    # another model's header
      | \[/?\p{{Lu}}{{3,12}}\]                     # `[/INST]`
      | (?<=\s)[-=]>
    )\n*""",
    regex.VERBOSE | regex.MULTILINE,
)
_NAMES_AN_ANSWER = regex.compile(r"(?i)(?:\b(?:response|answer|assistant|output|completion|reply)|/INST)\W*$")
_DECORATION = regex.compile(r"\W*")


def with_roles(examples: Iterable[Example], renderer: Renderer, marker: str | None) -> Iterator[Example]:
    """The examples, with a `Transcript` for each plain text that shows where its answers are.

    `marker` is the user's. An empty one says that the texts have no roles.
    """
    if marker == "":
        yield from examples
        return
    rest = iter(examples)
    sample = list(islice(rest, _N_SAMPLED))
    texts = [example.text for example in sample if isinstance(example, PlainText)]
    if marker and texts and sum(marker in text for text in texts) <= len(texts) / 2:
        raise VocabXError(f"Most texts lack the response_marker {visible(marker)}. Give it exactly as they have it.")
    # A space after a marker belongs to the answer's first word.
    markers = [marker.rstrip(" ") or marker] if marker else _shared_markers(texts)

    for example in chain(sample, rest):
        if not isinstance(example, PlainText):
            yield example
            continue
        text = renderer.without_bos(example.text)
        by_headers = None if marker else _by_headers(text, renderer)
        found = by_headers or _by_marker(text, markers, renderer.eos)
        yield replace(found, is_guessed=not (marker or by_headers or _names_an_answer(markers))) if found else example


def _by_headers(text: str, renderer: Renderer) -> Transcript | None:
    opener = renderer.answer_opener
    if not opener or opener not in text:
        return None
    prompt, *written = text.split(opener)
    system = ""
    if renderer.user_opener and renderer.user_opener in prompt:
        system = prompt[: prompt.index(renderer.user_opener) + len(renderer.user_opener)]
    prompt, exchanges = prompt.removeprefix(system), []
    for rest in written:
        ending = min((each for each in renderer.endings if each.strip() and each in rest), key=rest.index, default="")
        answer, _, after = rest.partition(ending) if ending else (rest, "", "")
        exchanges.append(Exchange(prompt + opener, answer, ending))
        prompt = after
    return Transcript(exchanges, system, prompt)


def _by_marker(text: str, markers: Sequence[str], eos: str) -> Transcript | None:
    """The answer follows the last of `markers`. Where that occurs several times, the earlier are worked examples."""
    if not markers or markers[-1] not in text:
        return None
    prompt, marker, rest = text.rpartition(markers[-1])
    answer, ending, tail = rest.partition(eos) if eos else (rest, "", "")
    return Transcript([Exchange(prompt + marker, answer, ending)], tail=tail, markers=tuple(markers))


def _shared_markers(texts: Sequence[str]) -> list[str]:
    r"""Those that nearly every text has, in order, up to the one that opens the answer.

    >>> _shared_markers([f"### Frage:\n{i}?\n\n### Antwort:\nNote: {i}" for i in range(10)])
    ['### Frage:\n', '### Antwort:\n']
    """
    places = defaultdict(list)
    for text in texts:
        matches = (match for match in _MARKER.finditer(text.rstrip()) if match.end() < len(match.string))
        for marker, place in {match[0]: match.start() for match in matches}.items():
            places[marker].append(place)
    shared = [marker for marker in places if len(places[marker]) >= _NEARLY_ALL * len(texts)]
    shared.sort(key=lambda marker: fmean(places[marker]))
    after_text = [marker for marker in shared if any(places[marker])]

    chosen = [marker for marker in after_text if _names_an_answer([marker])][:1]
    if not chosen and after_text and len(texts) >= _MIN_TEXTS and median(map(len, texts)) <= _MAX_CHARACTERS:
        # An answer's own labels are seldom set off as the markers are.
        chosen = [marker for marker in after_text if _decoration(marker) == _decoration(shared[0])][-1:]
    return shared[: shared.index(chosen[0]) + 1] if chosen else []


def _names_an_answer(markers: Sequence[str]) -> bool:
    return bool(_NAMES_AN_ANSWER.search(markers[-1]))


def _decoration(marker: str) -> str:
    return _DECORATION.findall(marker)[0]
