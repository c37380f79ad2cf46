"""Send the same requests to the control and to the adapted model, in turns, and sum up cost and quality."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from statistics import fmean, median
from typing import Any

from vocabx_hf.corpus.examples import Chat, Example
from vocabx_hf.corpus.rendering.render import Renderer
from vocabx_hf.errors import VocabXError
from vocabx_hf.hints import FastTokenizer
from vocabx_hf.measure.backends import Backend, Batch, Completion, Engine, Request
from vocabx_hf.measure.price_fit import fit_seconds, probe
from vocabx_hf.measure.scoring import Answer, score
from vocabx_hf.prices import Prices, cost, head_factor
from vocabx_hf.progress import track
from vocabx_hf.report import Report, sections
from vocabx_hf.report.forecast import ServingPrice
from vocabx_hf.tokenizer.patterns import trie

MODELS = ("control", "adapted")
OUTCOMES = ("complete", "truncated", "empty", "failed")
_REASONING = re.compile(r"\A\s*(?:<think>)?(.*?)</think>\s*", re.DOTALL)


@dataclass(frozen=True)
class Case:
    request: Request
    reference: str
    n_prompt_tokens: int | None = None
    """Under the adapted tokenizer."""


def make_cases(examples: Iterable[Example], tokenizer: FastTokenizer, max_tokens: int | None) -> list[Case]:
    """A request for each example's last answer. Both models get the same limit, too high for a sound answer to meet."""
    renderer = Renderer(tokenizer)
    cases = []
    bos = tokenizer.decode(tokenizer.encode(""))
    for example in examples:
        prompt, chat, reference, images = renderer.question(example)
        if not reference:
            continue
        messages = None
        if isinstance(example, Chat) and not example.keywords:
            messages = list(example.messages[: example.answer_numbers[-1]])
        without_bos = prompt.removeprefix(bos) if chat and bos and prompt.startswith(bos) else None
        limit = max_tokens or 32 + len(reference.encode())
        request = Request(prompt, chat, limit, messages, without_bos=without_bos, images=images)
        # An engine may scale an image as it likes, so its count of those tokens says nothing about its tokenizer.
        n_tokens = None if images else len(tokenizer.encode(prompt, add_special_tokens=not chat, verbose=False))
        cases.append(Case(request, reference, n_tokens))
    if not cases:
        raise VocabXError(
            "The data has no example with an answer. `vocabx bench` needs chats, or prompts and completions."
        )
    return cases


@dataclass
class Bench:
    """One batch size. What has been measured stays here if `run` is stopped."""

    backends: Mapping[str, Backend]
    cases: Sequence[Case]
    batch_size: int
    n_requests: int
    n_repeats: int
    unsent_tokens: Sequence[str] = ()
    """The special tokens, where the engine may strip them from its answers."""
    turns: list[tuple[int, list[Case], dict[str, Batch]]] = field(default_factory=list)
    """(repeat, cases, each model's batch)."""
    seconds: dict[str, Any] | None = None
    engines: dict[str, Any] = field(default_factory=dict)
    finished: bool = False

    def run(self, fit_prices: bool, context: int | None = None) -> None:
        for backend in self.backends.values():
            backend.run(probe(self.batch_size, 32, 4))
        n_batches = math.ceil(self.n_requests / self.batch_size)
        n_turns = n_batches * self.n_repeats
        for turn in track(range(n_turns), f"Timing at batch size {self.batch_size}", n_turns):
            # Each repeat takes new examples while there are any: a cache would remember whole prompts.
            cases = [self.cases[(turn * self.batch_size + i) % len(self.cases)] for i in range(self.batch_size)]
            requests = [case.request for case in cases]
            batches = {name: self.backends[name].run(requests) for name in (MODELS[::-1] if turn % 2 else MODELS)}
            self.turns.append((turn // n_batches, cases, batches))
            self._check_not_all_failing()
        self.engines = {name: backend.describe() for name, backend in self.backends.items()}
        if fit_prices:
            n_prompt_tokens = round(fmean(c.n_prompt_tokens for c in self._completions("control")))
            self.seconds = fit_seconds(self.backends["control"], self.batch_size, max(n_prompt_tokens, 1), context)
        self.finished = True

    def _check_not_all_failing(self) -> None:
        for name in MODELS:
            latest = self._completions(name)[-max(self.batch_size, 3) :]
            if len(latest) >= 3 and all(completion.outcome == "failed" for completion in latest):
                raise VocabXError(f"Every recent request to the {name} model failed. {latest[-1].text}")

    def _completions(self, name: str) -> list[Completion]:
        return [completion for _, _, batches in self.turns for completion in batches[name].completions]

    def summary(self, report: Report | None, engine: Engine, price: ServingPrice | None) -> sections.Serving:
        n_sent = len(self.turns) * self.batch_size
        price = price or ServingPrice()
        prices = self._prices(report)
        price_per_hour = price.price_per_hour
        keys = report.decision_keys if report else []
        result: sections.Serving = {
            "basis": "measured",
            "data": f"{n_sent:,} requests from {min(n_sent, len(self.cases)):,} examples",
            "batch_size": self.batch_size,
            "price_per_hour": price_per_hour,
            "control": self._model_summary("control", keys, price_per_hour),
            "adapted": self._model_summary("adapted", keys, price_per_hour),
            "time_saved": self._time_saved(),
            "seconds_per": self.seconds,
            "prices": asdict(prices) if prices else None,
            "estimated_time_saved": _estimated_saving(report, prices) if report and prices else None,
            "backend": engine.backend,
            "speculation": engine.speculation,
            "prefix_caching": engine.prefix_caching,
            "label": engine.label,
            "finished": self.finished,
        }
        result["miscounted_prompts"] = sum(
            completion.outcome != "failed" and case.n_prompt_tokens not in (None, completion.n_prompt_tokens)
            for case, completion in zip(self._cases(), self._completions("adapted"), strict=True)
        )
        if self.finished and result["time_saved"]:
            control_seconds = sum(batches["control"].seconds for _, _, batches in self.turns) / n_sent
            if money := price.money(control_seconds, result["time_saved"]["median"]):
                result["money"] = money
        return result

    def _cases(self) -> list[Case]:
        return [case for _, cases, _ in self.turns for case in cases]

    def _comparable(self, text: str) -> str:
        """A text less what a server may leave out of it: special tokens, and the spacing around reasoning."""
        if found := _REASONING.match(text):
            reasoning, answer = found[1].strip(), text[found.end() :]
            text = f"<think>{reasoning}</think>{answer}" if reasoning else answer
        return self._unsent.sub("", text)

    @cached_property
    def _unsent(self) -> re.Pattern[str]:
        return re.compile(trie(self.unsent_tokens))

    def _repeats(self) -> list[list[dict[str, Batch]]]:
        numbers = sorted({repeat for repeat, _, _ in self.turns})
        return [[batches for repeat, _, batches in self.turns if repeat == number] for number in numbers]

    def _model_summary(self, name: str, keys: list[str], price_per_hour: float | None) -> sections.ServedModel:
        completions = self._completions(name)
        answers = [
            Answer(self._comparable(case.reference), self._comparable(c.text), [], c.outcome in ("complete", "empty"))
            for case, c in zip(self._cases(), completions, strict=True)
        ]
        # All the time is charged to the complete answers, so that a model is no cheaper for giving up.
        repeats = [
            (sum(turn[name].seconds for turn in turns), served)
            for turns in self._repeats()
            if (served := [c for turn in turns for c in turn[name].completions if c.outcome == "complete"])
        ]
        each = [seconds / len(served) for seconds, served in repeats]
        outcomes = Counter(completion.outcome for completion in completions)
        return {
            "engine": self.engines.get(name, {}),
            "seconds_per_request": _spread(each),
            "requests_per_second": _spread([1 / seconds for seconds in each]),
            "latency_seconds": _spread([fmean(c.seconds for c in served) for _, served in repeats]),
            "first_token_seconds": _spread([fmean(c.first_token_seconds for c in served) for _, served in repeats]),
            "cost_per_1000_requests": _spread([s * price_per_hour / 3.6 for s in each] if price_per_hour else []),
            "tokens_in": sum(c.n_prompt_tokens for c in completions),
            "tokens_cached": _n_cached(completions),
            "tokens_out": sum(c.n_generated_tokens for c in completions),
            "outcomes": {outcome: outcomes[outcome] for outcome in OUTCOMES},
            "quality": score(answers, keys),
        }

    def _time_saved(self) -> sections.Spread | None:
        """By repeat, the lesser of the saving over all batches and over those in which every answer was complete.

        So an answer that is cut off, empty or lost can lower the figure and never raise it.
        """
        savings = []
        for turns in self._repeats():
            sound = [t for t in turns if all(c.outcome == "complete" for b in t.values() for c in b.completions)]
            if sound:
                savings.append(min(_saving(turns), _saving(sound)))
        return _spread(savings)

    def _prices(self, report: Report | None) -> Prices | None:
        """In prompt tokens. The system prompt is as cheap as the cache was seen to make it.

        Where no counts are sent, the probes decide alone: without a cache, a repeated prompt is no quicker.
        """
        if not (report and self.seconds):
            return None
        unit = self.seconds["prompt_token"]
        completions = self._completions("control")
        n_system = report.tokens["fields"].get("system", {"before": 0})["before"] / report.tokens["requests"]
        n_cached = _n_cached(completions)
        cached_share = 1.0
        if n_cached is not None:
            cached_share = min(n_cached / len(completions) / n_system, 1) if n_system else 0
        return Prices(
            system=round(1 - cached_share * (1 - self.seconds["cached_prompt_token"] / unit), 3),
            assistant=round(self.seconds["answer_token"] / unit, 3),
            head_row=self.seconds["head_row"] and float(f"{self.seconds['head_row'] / unit:.3g}"),
        )


def _n_cached(completions: list[Completion]) -> int | None:
    """None if no reply had a count. A server that does count may leave out a zero."""
    counts = [c.n_cached_tokens for c in completions if c.n_cached_tokens is not None]
    return sum(counts) if counts else None


def _saving(turns: list[dict[str, Batch]]) -> float:
    return 1 - sum(turn["adapted"].seconds for turn in turns) / sum(turn["control"].seconds for turn in turns)


def _estimated_saving(report: Report, prices: Prices) -> float:
    """The report's own token counts, at these prices."""
    before = {role: pair["before"] for role, pair in report.tokens["fields"].items()}
    after = {role: pair["after"] for role, pair in report.tokens["fields"].items()}
    factor = head_factor(prices, None, report.rows["before"], report.rows["after"])
    if factor is None:
        factor = report.cost["head_factor"] or 1
    return round(1 - cost(after, prices, factor) / cost(before, prices), 4)


def _spread(values: list[float]) -> sections.Spread | None:
    if not values:
        return None
    middle, least, most = (float(f"{pick(values):.4g}") for pick in (median, min, max))
    return {"median": middle, "min": least, "max": most}
