"""Put a new vocabulary's report together."""

from __future__ import annotations

from collections import Counter
from dataclasses import asdict, dataclass
from importlib.metadata import version
from typing import Any

import numpy as np

from vocabx_hf.corpus.shelf import Shelf
from vocabx_hf.corpus.split import Corpus
from vocabx_hf.options import Options
from vocabx_hf.prices import FIELDS, ModelShape, cost, head_factor
from vocabx_hf.report import ListedToken, Report, Section, saving
from vocabx_hf.vocabulary.adapted import manifest_of
from vocabx_hf.vocabulary.checks import token_spans
from vocabx_hf.vocabulary.learning import MIN_DOCUMENTS, MIN_SAVING, Learnt
from vocabx_hf.vocabulary.miners import MINERS
from vocabx_hf.vocabulary.origin import describe_base
from vocabx_hf.vocabulary.tally import Baseline, Tally, count_tokens

KINDS = ("subword", *MINERS, "phrase", "decision")
_EXCEPTIONS = {
    "crossed_boundaries": "a token crosses from the prompt into the answer",
    "crossed_values": "a token crosses the edge of a protected value",
    "split_decisions": "a decision that training lacked takes several tokens",
}
_MAX_TRAINING_ROWS_MEASURED, _MAX_TRAINING_BYTES_MEASURED = 2_000, 4 << 20


@dataclass
class Reporter:
    base: Any
    new: Any
    learnt: Learnt
    corpus: Corpus
    options: Options
    shape: ModelShape | None
    baseline: Baseline

    def report(self, example: str | None) -> Report:
        corpus, new_tokens = self.corpus, self.learnt.new_tokens
        documents, source, backend = self.baseline.documents, self.baseline.base, self.new.backend_tokenizer
        data = f"{len(documents):,} {'held-out' if corpus.held_out else 'training'} row{'s' * (len(documents) > 1)}"
        training = f"{len(corpus.learning):,} training rows"
        kinds = {backend.token_to_id(token.token): token.kind for token in new_tokens}
        tally = count_tokens(self.baseline, backend, kinds, self.learnt.findings)
        listed = [
            ListedToken(text, token.kind, token.uses, token.gain)
            for text, token in zip(backend.decode_batch([[i] for i in kinds]), new_tokens, strict=True)
        ]
        costs, sources = self._costs(tally, len(documents))
        n_rows, n_own = len(self.new), self.learnt.n_tokens_by_own_encoder(documents, source)
        return Report(
            version=version("vocabx-hf"),
            fingerprint=manifest_of(self.new)["fingerprint"],
            base=describe_base(self.base.name_or_path),
            options=asdict(self.options),
            data={
                "rows": corpus.n_rows, "duplicates": corpus.n_duplicates, "skipped": 0,
                "learnt_from": len(corpus.learning), "held_out": len(corpus.held_out),
            },
            rows={
                "basis": "measured", "data": "the two tokenizers", "before": len(self.base), "after": n_rows,
                "kept": sum(i is not None for i in map(source.tokenizer.token_to_id, self.new.get_vocab())),
                "new": {kind: sum(token.kind == kind for token in new_tokens) for kind in KINDS},
            },
            tokens={
                "basis": "measured", "data": data, "requests": len(documents),
                "total": _pair(tally.before.total(), tally.after.total()),
                "fields": {name: _pair(tally.before[name], tally.after[name]) for name in FIELDS if tally.before[name]},
                "encoder": self.learnt.choice.encoder if self.learnt.choice else "base", "by_own_encoder": n_own,
            },
            cost={"basis": "estimated", "data": data, **costs},
            sources={"basis": "estimated", "data": data, "points": sources},
            curve={"basis": "estimated", "data": training, "points": self._curve(sources)},
            protected={"basis": "measured", "data": training, "keys": self._protected()},
            exceptions={"basis": "measured", "data": data, **{name: tally.exceptions[name] for name in _EXCEPTIONS}},
            example=self._example(example, listed),
            parameters=self.shape and {  # type: ignore[arg-type]
                "basis": "estimated", "data": "the model's config",
                **_pair(self.shape.n_parameters(self.shape.n_head_rows), self.shape.n_parameters(n_rows)),
            },
            warnings=self._warnings(tally, data, n_own),
            new_tokens=listed,
        )  # fmt: skip

    def _costs(self, tally: Tally, n_requests: int) -> tuple[Section, dict[str, float]]:
        """The cost section, and each source's saving as a share of the cost before."""
        prices = self.options.prices
        factor = head_factor(prices, self.shape, len(self.base), len(self.new))
        if factor is not None and self.options.method == "none":
            factor = 1
        before, after = cost(tally.before, prices), cost(tally.after, prices, 1 if factor is None else factor)
        fixed = _has_fixed_system_prompt(_first_rows(self.corpus.learning))
        saved = dict.fromkeys(KINDS, 0.0)
        for (name, kind), n_tokens in tally.saved.items():
            if not (fixed and name == "system"):
                saved[kind] += n_tokens * prices.of(name)
        saved["fixed_system"] = (tally.before["system"] - tally.after["system"]) * prices.system * fixed
        saved["head"] = cost(tally.after, prices) - after
        saved["cuts_and_pruning"] = before - after - sum(saved.values())
        scale = 1000 / n_requests
        section = {
            "prices": asdict(prices),
            "head_factor": factor,
            "per_1000_requests": _pair(round(before * scale), round(after * scale)),
            "fixed_system_saving_per_1000_requests": round(saved["fixed_system"] * scale) if fixed else None,
        }
        return section, {name: round(value / (before or 1), 5) for name, value in saved.items()}

    def _curve(self, sources: dict[str, float]) -> list[list[float]]:
        """(rows, share of the cost saved), were the least valuable rows given up one by one."""
        choice = self.learnt.choice
        if choice is None or choice.row_values is None:
            return []
        values = np.sort(choice.row_values)[: len(self.new) - 1]
        lost = np.concatenate(([0], np.cumsum(values)))
        n_rows, final_saving = len(self.new), sum(sources.values()) - sources["head"]
        sizes = np.unique(np.geomspace(n_rows - len(values), n_rows, 40).round().astype(int))
        points = [[int(size), round(float(final_saving - lost[n_rows - size]), 5)] for size in sizes]
        return [point for point in points if point[1] >= min(final_saving, 0)]

    def _protected(self) -> list[Section]:
        return [
            {
                "key": finding.key,
                "kind": finding.kind,
                "reason": finding.reason,
                "uses": finding.n_uses,
                "values": sorted({text for _, _, text in finding.decisions}),
            }
            for finding in self.learnt.findings
        ]

    def _example(self, text: str | None, listed: list[ListedToken]) -> Section:
        """The user's text split both ways, or else the best new tokens one after another."""
        if text:
            before, after = split_text(self.base, text), split_text(self.new, text)
        else:
            after = [token.text for token in listed if "\ufffd" not in token.text][:8]
            before = [piece for token in after for piece in split_text(self.base, token)]
        return {"from_user": bool(text), "before": before, "after": after}

    def _warnings(self, tally: Tally, data: str, n_own: int | None) -> list[str]:
        warnings = [
            f"In {data}, {text} {tally.exceptions[name]:,} times."
            for name, text in _EXCEPTIONS.items()
            if tally.exceptions[name]
        ]
        if not self.corpus.held_out:
            warnings.append(
                "No row was held out, so the savings are on training rows and too high. Pass evaluation data."
            )
        if self.options.method != "none" and saving(_pair(tally.before.total(), tally.after.total())) < 0.01:
            preset = self.options.preset
            in_free_text = f", and in free text save {MIN_SAVING[preset]} tokens" if MIN_SAVING[preset] else ""
            warnings.append(
                f"The new vocabulary saves under 1% of the tokens. With preset={preset!r} a macro must "
                f"stand in {MIN_DOCUMENTS[preset]} distinct rows{in_free_text}: add data, or raise the budgets."
            )
        if n_own:
            warnings.append(
                f"`tokenizers` cannot run this method's own encoder, so the file holds the closest that it can. In "
                f"{data}, the file gives {tally.after.total():,} tokens and the method's own {n_own:,}: a difference "
                f"of {tally.after.total() / n_own - 1:+.2%}."
            )
        if self.corpus.n_spelling_special:
            warnings.append(
                f"Rows whose own text spells a special token: {self.corpus.n_spelling_special:,}. It is read as that "
                "token, as in the base, and is part of no new one. Escape it if it is meant as plain text."
            )
        if self.options.preset == "max" and self.options.method != "none":
            warnings.append(
                "preset='max' admits tokens that are too rare for a fine-tune to learn, and lets them start and end "
                "inside numbers and words. Compare the trained model with a control before serving it."
            )
        return warnings


def split_text(tokenizer: Any, text: str) -> list[str]:
    """A text cut where its tokens end. A token that ends inside a character shows as an empty string."""
    ends = [end for _, end in token_spans(tokenizer, text)]
    return [text[start:end] for start, end in zip([0, *ends], ends, strict=False)]


def _pair(before: float, after: float) -> Section:
    return {"before": before, "after": after}


def rows_to_measure(corpus: Corpus) -> Shelf:
    return corpus.held_out or _first_rows(corpus.learning)


def _first_rows(documents: Shelf) -> Shelf:
    return documents[:_MAX_TRAINING_ROWS_MEASURED].split(_MAX_TRAINING_BYTES_MEASURED)[0]


def _has_fixed_system_prompt(documents: Shelf) -> bool:
    prompts = Counter(text for document in documents for name, text in document.parts[:1] if name == "system")
    return any(n >= 0.9 * len(documents) for n in prompts.values())
