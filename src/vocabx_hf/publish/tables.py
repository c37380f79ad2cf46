"""The tables that set models side by side: a verdict, the forecast, a run of `vocabx bench`, and `vocabx compare`."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from vocabx_hf.report import CHECKS, Report, change, printable, saving, sections

ROLE_NAMES = {"system": "System", "user": "User", "tool": "Tools", "assistant": "Answer", "text": "Text"}
# The largest losses come first, and the JSON has the rest.
_N_ROWS = 10
# More of these is neither better nor worse.
_WITHOUT_FLIPS = ("length", "variety")
_SPREADS = {
    "seconds_per_request": "Machine seconds a request",
    "latency_seconds": "Seconds to the whole answer",
    "first_token_seconds": "Seconds to the first token",
    "requests_per_second": "Requests a second",
    "cost_per_1000_requests": "Cost per 1,000 requests",
}
_COUNTS = {"tokens_in": "Tokens in", "tokens_cached": "Of those, cached", "tokens_out": "Tokens out"}
# Below this many parameters, a server's overhead counts for more than the roofline allows.
_SMALL_MODEL = 2e9


class Quoted(str):
    """A cell that comes from users' data, to be shown as code and never interpreted."""

    def __new__(cls, text: str) -> Quoted:
        return super().__new__(cls, printable(text))


@dataclass(frozen=True)
class Table:
    title: str
    caption: str
    header: list[str] = field(default_factory=list)
    rows: list[list[str]] = field(default_factory=list)
    plot: str = ""

    def is_numeric(self, column: int) -> bool:
        return all(re.fullmatch(r"(?:[-+\d,.%() →]|to|e[-+])*", row[column]) for row in self.rows)


def verdict_sentence(result: sections.Evaluation) -> str:
    against = "a control" if _other(result) == "control" else "another adapted model"
    accepted = f"{result['margin']:g} point{'' if result['margin'] == 1 else 's'}"
    verdict = f"Verdict: {result['verdict']}, against {against}, where a loss of {accepted} is accepted."
    return f"{verdict} {result['reason']} {result.get('next_step', '')}".strip()


def evaluation_tables(result: sections.Evaluation) -> list[Table]:
    """The metrics, and those of the tables behind them that have rows."""
    tables = [
        _metrics(result),
        _key_scores(result, "By key", "The share of answers with the key right.", result.get("by_key", ())),
        _key_scores(result, "By label", "The share of a label's answers that have it.", result.get("by_label", ())),
        _confusions(result),
        _disagreements(result),
    ]
    return [table for table in tables if table.rows]


def _other(result: sections.Evaluation) -> str:
    return result.get("against", "control")


def _metrics(result: sections.Evaluation) -> Table:
    other = _other(result)
    rows = []
    spotless = []
    for each in result["metrics"]:
        name = each["metric"]
        if name in CHECKS and each["control"] == each["adapted"] == 100:
            spotless.append(name)
            continue
        difference = "{} ({} to {})".format(*map(_signed, (each["difference"], *each["interval"])))
        flips = f"+{each['wins']:,} -{each['losses']:,}" if "wins" in each and name not in _WITHOUT_FLIPS else ""
        rows.append(
            [Quoted(name), f"{each['control']:.1f}", f"{each['adapted']:.1f}", difference, flips, each["verdict"]]
        )
    sentences = [f"Measured on {result['data']}. Flips are the examples that got better and worse."]
    if any(each["metric"] == "length" for each in result["metrics"]):
        sentences.append("Length and variety are in percent of the references'.")
    if spotless:
        sentences.append(f"Both score 100 by {', '.join(spotless)}.")
    if result["generated_tokens"]["before"]:
        sentences.append(f"Generated tokens, against the {other}'s: {change(result['generated_tokens'])}.")
    if any((unfinished := result["unfinished"]).values()):
        sentences.append(
            f"Answers that did not stop: {unfinished['after']:,}, against the {other}'s {unfinished['before']:,}."
        )
    header = ["Metric", other.capitalize(), "Adapted", "Difference (interval)", "Flips", "Verdict"]
    return Table(f"Against the {other}", " ".join(sentences), header, rows)


def _signed(figure: float) -> str:
    """With every digit that the verdict rests on."""
    return f"{figure:+.2f}" if round(figure, 2) == figure else f"{figure:+g}"


def _key_scores(result: sections.Evaluation, title: str, caption: str, scores: Sequence[sections.KeyScore]) -> Table:
    rows = []
    for each in scores[:_N_ROWS]:
        name = f"{each['key']}: {each['label']}" if "label" in each else each["key"]
        rows.append([Quoted(name), f"{each['answers']:,}", f"{each['control']:.1f}", f"{each['adapted']:.1f}"])
    if len(scores) > _N_ROWS:
        caption += f" These are the {_N_ROWS} of {len(scores):,} on which the adapted model does worst."
    return Table(title, caption, ["Key", "Answers", _other(result).capitalize(), "Adapted"], rows)


def _confusions(result: sections.Evaluation) -> Table:
    rows = []
    for each in result.get("confusions", ()):
        texts = map(Quoted, (each["key"], each["expected"], each["written"]))
        rows.append([*texts, f"{each['control']:,}", f"{each['adapted']:,}"])
    header = ["Key", "Expected", "Written", _other(result).capitalize(), "Adapted"]
    return Table("Confusions", "The adapted model's commonest, and how often each model made them.", header, rows)


def _disagreements(result: sections.Evaluation) -> Table:
    rows: list[list[str]] = [
        [Quoted(text) for text in (each["prompt"], each["reference"], each["control"], each["adapted"])]
        for each in result["disagreements"]
    ]
    caption = "The examples on which the scores differ most, either way. A long text shows only its end."
    header = ["Prompt", "Reference", _other(result).capitalize(), "Adapted"]
    return Table("Where the models disagree", caption, header, rows)


def forecast_table(report: Report) -> Table:
    """Each pair is the control's figure, and then the adapted model's."""
    assert report.deployment
    header = ["At once", "Seconds to answer", "Requests a second", "Time saved"]
    rows = []
    for each in report.forecast:
        seconds = f"{figure(each['control_seconds'])} → {figure(each['seconds'])}"
        rates = f"{figure(each['control_requests_per_second'])} → {figure(each['requests_per_second'])}"
        rows.append([f"{each['concurrency']}", seconds, rates, f"{each['time_saved']:.0f}%"])
        if (before := each["control_per_month"]) is not None:
            rows[-1].append(f"{figure(before)} → {figure(before - (each['saved_per_month'] or 0))}")
    caption = (
        "Estimated from the model's size, for 16-bit weights and no prefix cache. Against published timings of 8B "
        "models on an H100, such estimates were mostly off by under 10%, and the time saved by under 3 points."
    )
    if report.deployment["shape"]["n_layer_parameters"] < _SMALL_MODEL:
        caption += " A model this small may take twice as long."
    if n_requests := report.deployment["requests_per_day"]:
        header.append("Cost a month")
        price = report.deployment["price_per_hour"]
        caption += f" Costs are for {n_requests:,} requests a day, at {price:g} for each hour of work."
    return Table(f"Forecast for one {gpu_name(report)}", caption, header, rows)


def gpu_name(report: Report) -> str:
    return _plain(report.forecast[0]["gpu"])


def figure(value: float) -> str:
    """
    >>> figure(0.01234), figure(12345.6)
    ('0.0123', '12,346')
    """
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _plain(name: str) -> str:
    return re.sub(r"[^\w ,.-]", " ", name)


def serving_title(run: sections.Serving) -> str:
    caching = {True: ", prefix caching on", False: ", prefix caching off", None: ""}[run["prefix_caching"]]
    label = ", " + _plain(run["label"]) if run["label"] else ""
    speculation = ", with speculation" if run["speculation"] else ""
    return f"{run['backend']}, batch size {run['batch_size']}{caching}{speculation}{label}"


def serving_table(run: sections.Serving, other: str = "control") -> Table:
    """`other` is what to call the model that the adapted one is set beside."""
    models: Sequence[Mapping[str, Any]] = run["control"], run["adapted"]
    rows = [[label, *(_spread(model[name], ".3g") for model in models)] for name, label in _SPREADS.items()]
    rows += [[label, *(_count(model[name]) for model in models)] for name, label in _COUNTS.items()]
    rows.append(["Peak memory, GB", *(str(model["engine"].get("peak_memory_gb", "")) for model in models)])
    for name, label in (("exact_match", "Exact match"), ("valid_json", "Valid JSON")):
        shares = [model["quality"][name] for model in models]
        rows.append([label, *("" if share is None else f"{share:.1%}" for share in shares)])
    for name in ("truncated", "empty", "failed"):
        rows.append([f"{name.capitalize()} answers", *(f"{model['outcomes'][name]:,}" for model in models)])
    rows = [row for row in rows if any(row[1:])]
    header = ["Measure", other.capitalize(), "Adapted"]
    return Table(f"Serving: {serving_title(run)}", _caption(run, other), header, rows)


def _caption(run: sections.Serving, other: str) -> str:
    engine = run["adapted"]["engine"]
    where = f" ({engine['device']}, {engine['dtype']}, version {engine['version']})" if engine else ""
    sentences = [f"Measured on {run['data']}{where}; ranges are over repeats."]
    if not run["finished"]:
        sentences.append("The run was cut short.")
    if run["time_saved"]:
        sentences.append(f"Time saved: {_spread(run['time_saved'], '.1%')}.")
    else:
        sentences.append("No saving is claimed: in no batch did both models complete every answer.")
    if run["price_per_hour"]:
        sentences.append(f"Costs are at {run['price_per_hour']:g} an hour.")
    if money := run.get("money"):
        sentences += _money(money, other)
    if run["prices"]:
        sentences.append(
            f"An answer token costs {run['prices']['assistant']:.1f} prompt tokens here, at which the estimated "
            f"saving is {run['estimated_time_saved']:.1%}."
        )
    return " ".join([*sentences, miscount_warning(run)]).strip()


def miscount_warning(run: sections.Serving) -> str:
    n_prompts = run.get("miscounted_prompts")
    if not n_prompts:
        return ""
    return (
        f"For {n_prompts:,} prompts, the engine counted other tokens than the adapted tokenizer does, so the model may "
        "be reading ids that it was not trained on. Check the served tokenizer and chat template."
    )


def _money(money: sections.Money, other: str) -> list[str]:
    saved = money["saved_per_month"]
    cost = money["training_cost"]
    days = money["payback_days"]
    traffic = (
        f"At {money['requests_per_day']:,} requests a day, the {other} would cost {money['control_per_month']:,.2f} a "
        f"month, and the adapted model {abs(saved):,.2f} {'less' if saved > 0 else 'more'}."
    )
    if cost is None:
        return [traffic, "The fine-tune's time is not known: --training-hours gives it."]
    payback = "never pays for itself" if days is None else f"pays for itself in {days:,.1f} days"
    return [traffic, f"The fine-tune cost {cost:,.2f} at that price, and {payback}."]


def _count(count: int | None) -> str:
    return "unknown" if count is None else f"{count:,}"


def _spread(spread: sections.Spread | None, form: str) -> str:
    return f"{spread['median']:{form}} ({spread['min']:{form}} to {spread['max']:{form}})" if spread else ""


def comparison_table(comparison: dict[str, Any]) -> Table:
    methods = sorted(comparison["methods"], key=lambda method: method["cost"]["after"])
    fields = list(methods[0]["fields"]) if len(methods[0]["fields"]) > 1 else []
    rows = []
    for method in methods:
        pairs = [*map(method["fields"].get, fields), method["total"], method["cost"]]
        counts = [f"{method['rows']:,}", f"{method['base_rows_kept']:,}", f"{method['seconds']:.1f}"]
        rows.append([method["name"], *(f"{saving(pair):.1%}" for pair in pairs), *counts])
    head = "counts the smaller head" if comparison["head_counted"] else "leaves out the head, for want of a config.json"
    caption = f"Tokens saved are measured on {comparison['data']}. Cost saved is estimated, and {head}."
    caption += " Kept tokens are those that the base has too."
    for method in filter(lambda method: method["by_own_encoder"], methods):
        own = saving({"before": method["total"]["before"], "after": method["by_own_encoder"]})
        caption += f" Under its own encoder, which `tokenizers` cannot run, {method['name']} saves {own:.1%}."
    header = ["Method", *map(ROLE_NAMES.__getitem__, fields), "All", "Cost", "Size", "Kept", "Seconds"]
    return Table(f"Saved with at most {comparison['ceiling']:,} tokens", caption, header, rows)
