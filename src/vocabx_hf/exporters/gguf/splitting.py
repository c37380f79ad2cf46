"""Choose the settings under which llama.cpp comes closest to the folder's ids, and count the prompts that differ."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from vocabx_hf.corpus.reading.sources import Source
from vocabx_hf.corpus.rendering.render import Question, Renderer
from vocabx_hf.errors import VocabXError
from vocabx_hf.hints import FastTokenizer
from vocabx_hf.progress import warn
from vocabx_hf.report import visible
from vocabx_hf.tokenizer.checks import sample_texts, spans_of
from vocabx_hf.tokenizer.llama_cpp import WORD_SPLITTERS, LlamaCppTokenizer, WordSplitter, find_literals, longest_first
from vocabx_hf.tokenizer.manifest import manifest_of
from vocabx_hf.tokenizer.pieces import without_macros
from vocabx_hf.tokenizer.probes import probe_texts

MAX_CHARACTERS = 8_000_000
_N_PROBES = 300
_N_TRIAL_PROMPTS = 200


def read_prompts(data: str, tokenizer: FastTokenizer, **reading: Any) -> list[Question]:
    """What comes before each example's last answer. Plain text counts whole."""
    renderer = Renderer(tokenizer)
    n_characters = 0
    prompts: list[Question] = []
    for example in Source(data, prompts_alone=True, **reading):
        if n_characters > MAX_CHARACTERS:
            warn(f"Only the first {len(prompts):,} prompts of {data} are checked.")
            break
        question = renderer.question(example)
        prompts.append(Question(question.prompt, question.is_chat))  # Its images need not stay in memory.
        n_characters += len(question.prompt)
    if not prompts:
        raise VocabXError(f"{data} holds no examples. Give --data a file of the prompts that the model will get.")
    return prompts


def made_up_prompts(tokenizer: FastTokenizer) -> list[Question]:
    """Awkward texts and the tokenizer's own tokens, each as a user's message."""
    texts = sample_texts(tokenizer)
    if not tokenizer.chat_template:
        return [Question(text, False) for text in texts]
    renderer = Renderer(tokenizer)
    return [Question(renderer.apply([{"role": "user", "content": text}], True), True) for text in texts]


@dataclass(frozen=True)
class Splitting:
    vocabulary: LlamaCppTokenizer
    splitter: WordSplitter
    literals: Mapping[str, int]
    """The ids, by text, of the tokens to mark USER_DEFINED."""
    adds_bos: bool
    n_prompts: int
    n_different: int
    example: str
    """The first difference, in words."""


def choose_splitting(
    tokenizer: FastTokenizer, prompts: Sequence[Question], representative: bool, stripped: bool = False
) -> Splitting:
    """`representative` says that the prompts are like those to be served, so that the choice may follow them.

    With `stripped`, the aim is not the folder's ids but those of the base's word pattern, with no literals.
    """
    backend = tokenizer.backend_tokenizer
    backend.no_truncation()
    backend.no_padding()
    if (kind := type(backend.model).__name__) != "BPE":
        raise VocabXError(f"This tokenizer is {kind}, which llama.cpp would not split alike. Use method='vocabx'.")
    vocabulary = LlamaCppTokenizer(backend)
    texts = [each.prompt for each in prompts]
    literals = {} if stripped else _choose_literals(tokenizer, vocabulary, texts if representative else [])
    targets = [without_macros(tokenizer, whole_words) for whole_words in (False, True)] if stripped else [backend]
    backend = targets[0]
    splitter = _choose_splitter(backend, vocabulary, literals, texts[:_N_TRIAL_PROMPTS] if representative else [])

    expected = [backend.encode(each.prompt, add_special_tokens=not each.is_chat).ids for each in prompts]
    bos = [] if tokenizer.bos_token_id is None else [tokenizer.bos_token_id]
    always_bos = backend.encode("").ids[:1] == bos and all(ids[:1] == bos for ids in expected)
    adds_bos = bool(bos) and (always_bos or splitter.name == "gemma4")  # For that one, llama.cpp insists.
    different = []
    for asked, wanted, got in zip(prompts, expected, vocabulary.encode(texts, splitter, literals), strict=True):
        if adds_bos and not (asked.is_chat and got[:1] == bos):  # The server takes a template's own BOS off.
            got = bos + got
        if all(each.encode(asked.prompt, add_special_tokens=not asked.is_chat).ids != got for each in targets):
            different.append((wanted, got))
    example = _describe(tokenizer, *different[0]) if different else ""
    return Splitting(vocabulary, splitter, literals, adds_bos, len(prompts), len(different), example)


def _choose_literals(tokenizer: FastTokenizer, vocabulary: LlamaCppTokenizer, texts: Sequence[str]) -> dict[str, int]:
    """A literal matches anywhere, even inside a word. One that does so wrongly more often than rightly is left out.

    Of those that the texts never show, the macros stay, but no decision or tail, which needs a whole segment.
    """
    manifest = manifest_of(tokenizer)
    possible = vocabulary.possible_literals
    if manifest.get("runtime"):
        return {tokenizer.decode([i]): i for i in manifest["literals"]}
    ordered = longest_first([*possible, *vocabulary.added])
    right = Counter[str]()
    wrong = Counter[str]()
    for text in texts:
        ids, spans = spans_of(tokenizer.backend_tokenizer.encode(text, add_special_tokens=False))
        wanted = {(start, i) for i, (start, _) in zip(ids, spans, strict=True)}
        for start, literal in find_literals(text, ordered):
            (right if (start, possible.get(literal)) in wanted else wrong)[literal] += 1
    whole = {*(text for _, text, _ in manifest.get("decisions", ())), *manifest.get("tails", ())}

    def is_wanted(text: str, i: int) -> bool:
        if right[text] or wrong[text]:
            return right[text] >= wrong[text]
        return text not in whole and tokenizer.encode(text, add_special_tokens=False) == [i]

    return {text: i for text, i in possible.items() if is_wanted(text, i)}


def _choose_splitter(
    backend: Any, vocabulary: LlamaCppTokenizer, literals: Mapping[str, int], trial: Sequence[str]
) -> WordSplitter:
    """By what it does, since a model's name does not tell which pattern its tokenizer.json has."""

    def n_different(texts: Sequence[str], splitter: WordSplitter) -> int:
        wanted = backend.encode_batch_fast(list(texts), add_special_tokens=False)
        return sum(a.ids != b for a, b in zip(wanted, vocabulary.encode(texts, splitter, literals), strict=True))

    counts = {
        splitter: (n_different(trial, splitter), n_different(probe_texts(_N_PROBES), splitter))
        for splitter in WORD_SPLITTERS
        if splitter.byte_level == vocabulary.byte_level
    }
    best = min(counts, key=counts.__getitem__)
    if counts[best][1] > _N_PROBES / 2:
        raise VocabXError(
            "llama.cpp cannot split text as this tokenizer does: most ordinary texts would get other ids. Use a base "
            "with the tokenizer of SmolLM2, Qwen, Llama 3 or Gemma 3, and method='vocabx'; or serve it with vLLM."
        )
    return best


def _describe(tokenizer: FastTokenizer, wanted: list[int], got: list[int]) -> str:
    at = next((i for i, (a, b) in enumerate(zip(wanted, got, strict=False)) if a != b), min(len(wanted), len(got)))
    before, after = (" ".join(visible(tokenizer.decode([i])[:40]) for i in ids[at : at + 3]) for ids in (wanted, got))
    return f"{before or 'the end'} becomes {after or 'nothing'}"
