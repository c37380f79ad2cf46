"""What lies behind a verdict: the scores by key and by label, the labels that are confused, and what to try next."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean

from vocabx_hf.measure.metrics import kind_of
from vocabx_hf.measure.scoring import Answer, values_by_key
from vocabx_hf.report import CHECKS, PASSING, Report, sections
from vocabx_hf.report.sections import Confusion, KeyScore

# A key that is rarer than this has no score worth reading, and a rarer value is no label.
_MIN_USES = 5
# The commonest few show the pattern.
_N_CONFUSIONS = 5
# A key with more distinct values than one to this many uses holds no labels.
_USES_OF_A_LABEL = 5
# One key is to blame if it lost this many points, and twice as many as any other.
_NOTABLE_LOSS = 3


def explain(
    control: Sequence[Answer], adapted: Sequence[Answer], report: Report | None
) -> tuple[list[KeyScore], list[KeyScore], list[Confusion]]:
    """(the scores by key, those by label, the commonest confusions). The largest losses come first."""
    expected = [values_by_key(answer.reference) for answer in control]
    labels = _labels_by_key(expected, report)
    by_key = defaultdict(list)
    by_label = defaultdict(list)
    confused: tuple[Counter[tuple[str, str, str]], ...] = Counter(), Counter()
    for wanted, *answers in zip(expected, control, adapted, strict=True):
        written = [values_by_key(answer.text if answer.stopped else "") for answer in answers]
        for key in sorted(wanted.keys() & labels.keys()):
            by_key[key].append([values[key] == wanted[key] for values in written])
            for label in sorted(labels[key].intersection(wanted[key])):
                by_label[key, label].append([label in values[key] for values in written])
                for counts, values in zip(confused, written, strict=True):
                    if label not in values[key]:
                        counts[key, label, _in_its_place(values[key], wanted[key], labels[key])] += 1

    key_scores = [_key_score(key, outcomes) for key, outcomes in by_key.items()]
    label_scores: list[KeyScore] = [
        {**_key_score(key, outcomes), "label": label} for (key, label), outcomes in sorted(by_label.items())
    ]
    confusions: list[Confusion] = [
        {"key": each[0], "expected": each[1], "written": each[2], "control": confused[0][each], "adapted": n}
        for each, n in confused[1].most_common(_N_CONFUSIONS)
    ]
    return sorted(key_scores, key=_net_wins), sorted(label_scores, key=_net_wins), confusions


def _labels_by_key(expected: Sequence[Mapping[str, list[str]]], report: Report | None) -> dict[str, set[str]]:
    """The keys to score, each with its labels, if any. A report gets published, so it gains no key and no label."""
    uses: dict[str, Counter[str]] = defaultdict(Counter)
    for values in expected:
        for key, texts in values.items():
            uses[key].update(texts)
    keys = [
        key
        for key, counts in uses.items()
        if counts.total() >= _MIN_USES and fmean(kind_of(text) == "prose" for text in counts) < 0.5
    ]
    if report:
        return {found["key"]: set(found["values"]) for found in report.protected["keys"] if found["key"] in keys}
    return {key: set(uses[key]) if len(uses[key]) * _USES_OF_A_LABEL <= uses[key].total() else set() for key in keys}


def _in_its_place(written: Sequence[str], wanted: Sequence[str], labels: set[str]) -> str:
    extra = [text for text in written if text not in wanted]
    if not extra:
        return "(nothing)"
    return extra[0] if extra[0] in labels else "(no known label)"


def _key_score(key: str, outcomes: Sequence[Sequence[bool]]) -> KeyScore:
    control, adapted = (round(100 * fmean(side), 1) for side in zip(*outcomes, strict=True))
    return {"key": key, "answers": len(outcomes), "control": control, "adapted": adapted}


def _net_wins(score: KeyScore) -> float:
    return (score["adapted"] - score["control"]) * score["answers"]


def next_step(result: sections.Evaluation, report: Report | None) -> str:
    """The one thing to try. It quotes no data, so it is safe as plain text."""
    if result["verdict"] in PASSING:
        return "Use it. `vocabx bench` measures the time and the money that it saves."
    if result["verdict"] == "worse":
        return _cure(result, report)
    deciding = next((each for each in result["metrics"] if each["reason"] == result["reason"]), None)
    if deciding and (margin := deciding.get("passing_margin")):
        return (
            f"If a loss of up to {margin:g} points is acceptable, run `vocabx evaluate --adapted DIR --rejudge "
            f"--margin {margin:g}`, which generates nothing. If not, judge on more examples, with --replace."
        )
    if deciding and deciding["metric"] == "length":
        return "Read some of the saved answers. If the longer ones are sound, judge with a --metric of your own."
    if deciding and "gets nothing right" in deciding["reason"]:
        return "Train both models for longer, check that the data is their task's, or give a --metric that suits it."
    return "Judge on more examples that neither model trained on, with `vocabx evaluate --replace`."


def _cure(result: sections.Evaluation, report: Report | None) -> str:
    failed = [each for each in result["metrics"] if each["verdict"] == "worse"]
    n_lost = max([0, *(each.get("losses", 0) - each.get("wins", 0) for each in failed)])
    if result["unfinished"]["after"] - result["unfinished"]["before"] > n_lost / 2:
        return "Much of the loss is in answers that do not stop. Train for another epoch."
    if any(each["metric"].startswith("call_tags") for each in failed):
        return "The calls lack their tags. Check that both models were trained with the same chat template and data."
    losses = [score["control"] - score["adapted"] for score in result.get("by_key", ())]
    if report and losses and losses[0] >= max([_NOTABLE_LOSS, *(2 * loss for loss in losses[1:])]):
        kinds = {found["key"]: found["kind"] for found in report.protected["keys"]}
        if kinds[result["by_key"][0]["key"]] in ("decision", "copy"):
            return "Most of the loss is in the first key of the table, which is protected. Train for another epoch."
        return "Most of the loss is in the first key of the table. Train again with `--protect KEY=copy`."
    if any(each["metric"] in CHECKS for each in failed):
        return "The writing has suffered. Train again with a higher --min-examples, so that fewer phrases are fused."
    return "Train for another epoch. If the loss stays, raise --min-examples, so that there are fewer tokens to learn."
