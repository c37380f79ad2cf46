"""The forecast, and each run of `vocabx bench`, as tables."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from vocabx_hf.publish.table import Table
from vocabx_hf.report import Report, sections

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
        "Estimated, in 16 bits with no prefix cache. For 8B models on an H100, times were mostly within 10%, and "
        "savings within 3 points."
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
    speculation = ", with speculation" * run["speculation"]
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
    saved, cost, days = money["saved_per_month"], money["training_cost"], money["payback_days"]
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
