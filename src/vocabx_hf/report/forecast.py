"""The time that serving takes on one GPU, by a roofline with no constant fitted to timings, and what time costs.

The server batches continuously, holds the weights and the KV cache in 16 bits, and caches no prefix. Every layer is
taken to attend to the whole context.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from vocabx_hf.errors import VocabXError
from vocabx_hf.prices import ModelShape, Prices
from vocabx_hf.report import sections

CONCURRENCIES = (1, 16, 128)
# A lightly loaded server. Headlines and prices are for this many requests at once.
USUAL_CONCURRENCY = 16
DEFAULT_GPU = "h100"
DAYS_A_MONTH = 30

# What good kernels reach of a card's rated bandwidth.
_BANDWIDTH_SHARE = 0.8
# And of its rated arithmetic.
_FLOPS_SHARE = 0.6
# vLLM's default.
_MEMORY_SHARE = 0.9
# Launching a layer's kernels.
_LAYER_SECONDS = 30e-6
# Of a value in bfloat16.
_BYTES = 2
# Prices are set before the data is read, so they assume a request of this many tokens.
_USUAL_CONTEXT = 512


class Gpu(NamedTuple):
    name: str
    bandwidth: float
    """In GB/s."""
    tflops: float
    """Dense, in bfloat16."""
    memory: float | None = None
    """In GB. Without it, any number of requests fit."""


# NVIDIA's rated figures. The A100 and the H100 are the SXM cards.
GPUS = {
    "l4": Gpu("L4", 300, 121, 24),
    "l40s": Gpu("L40S", 864, 362, 48),
    "a100": Gpu("A100", 2039, 312, 80),
    "h100": Gpu("H100", 3350, 989, 80),
    "h200": Gpu("H200", 4800, 989, 141),
    "rtx4090": Gpu("RTX 4090", 1008, 165, 24),
    "rtx5090": Gpu("RTX 5090", 1792, 210, 32),
}
OWN_GPU = "bandwidth=GB/s,tflops=N,memory=GB"


def gpu_named(name: str) -> Gpu:
    """
    >>> gpu_named("RTX 4090") == gpu_named("4090") == GPUS["rtx4090"]
    True
    """
    key = re.sub(r"nvidia|[\W_]", "", name.casefold())
    if gpu := GPUS.get(key) or GPUS.get(f"rtx{key}"):
        return gpu
    raise VocabXError(f"The GPU {name!r} is not known. Name one of {', '.join(GPUS)}, or give {OWN_GPU}.")


@dataclass(frozen=True)
class Roofline:
    """One model on one card."""

    shape: ModelShape
    gpu: Gpu
    vocab_size: int

    def seconds(self, n_prompt_tokens: float, n_answer_tokens: float, concurrency: int) -> float | None:
        """To a whole answer, with so many requests always in hand. None if not even one fits in memory."""
        batch = min(concurrency, self._n_that_fit(n_prompt_tokens + n_answer_tokens))
        if batch < 1:
            return None
        decoding = n_answer_tokens * self._step_seconds(batch, n_prompt_tokens + n_answer_tokens / 2)
        # A request waits for the prompts of the others in its batch, and for its turn if the batch is full.
        return (decoding + batch * n_prompt_tokens * self._prompt_token_seconds) * concurrency / batch

    def prices(self, concurrency: int) -> Prices:
        """What an answer token and a row of the head cost, in prompt tokens."""
        step = self._step_seconds(concurrency, _USUAL_CONTEXT)
        headless = Roofline(self.shape, self.gpu, 0)._step_seconds(concurrency, _USUAL_CONTEXT)
        unit = concurrency * self._prompt_token_seconds
        return Prices(assistant=_rounded(step / unit), head_row=_rounded((step - headless) / self.vocab_size / unit))

    @property
    def _prompt_token_seconds(self) -> float:
        """A prefill is bound by arithmetic: a multiplication and an addition for each weight."""
        return self._computing_seconds(self.shape.n_layer_parameters)

    def _step_seconds(self, batch: float, n_context_tokens: float) -> float:
        shape = self.shape
        n_in_head = self.vocab_size * shape.hidden_size
        reading = self._reading_seconds(shape.n_read_parameters(batch) + n_in_head)
        computing = batch * self._computing_seconds(shape.n_layer_parameters + n_in_head)
        attending = self._reading_seconds(batch * n_context_tokens * shape.n_cached_values)
        return max(reading, computing) + attending + shape.n_layers * _LAYER_SECONDS

    def _reading_seconds(self, n_values: float) -> float:
        return _BYTES * n_values / (_BANDWIDTH_SHARE * self.gpu.bandwidth * 1e9)

    def _computing_seconds(self, n_weights: float) -> float:
        return 2 * n_weights / (_FLOPS_SHARE * self.gpu.tflops * 1e12)

    def _n_that_fit(self, n_tokens: float) -> float:
        if self.gpu.memory is None:
            return float("inf")
        n_weights = self.shape.n_parameters(self.vocab_size) + self.shape.n_idle_parameters
        n_free_values = _MEMORY_SHARE * self.gpu.memory * 2**30 / _BYTES - n_weights
        return n_free_values // (n_tokens * self.shape.n_cached_values)


@dataclass(frozen=True)
class ServingPrice:
    price_per_hour: float | None = None
    requests_per_day: int | None = None
    training_hours: float | None = None

    def money(self, control_seconds: float, share_saved: float) -> sections.Money | None:
        """From the control's time for one request. The hardware is taken to be paid for only while it works.

        >>> money = ServingPrice(2.0, 36_000, training_hours=3).money(0.5, 0.6)
        >>> money["control_per_month"], money["saved_per_month"], money["payback_days"]
        (300.0, 180.0, 1.0)
        """
        if not (self.price_per_hour and self.requests_per_day):
            return None
        per_day = self.requests_per_day * control_seconds / 3600 * self.price_per_hour
        saved = per_day * share_saved
        training = None if self.training_hours is None else self.training_hours * self.price_per_hour
        return {
            "requests_per_day": self.requests_per_day,
            "control_per_month": _rounded(per_day * DAYS_A_MONTH),
            "saved_per_month": _rounded(saved * DAYS_A_MONTH),
            "training_cost": None if training is None else _rounded(training),
            "payback_days": _rounded(training / saved) if training is not None and saved > 0 else None,
        }


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")


def deployment_of(shape: ModelShape | None) -> sections.Deployment | None:
    """Until the user says otherwise, the commonest card and no prices."""
    if shape is None:
        return None
    return {"shape": vars(shape), "gpu": GPUS[DEFAULT_GPU]._asdict(), "price_per_hour": None, "requests_per_day": None}


def forecast(
    deployment: sections.Deployment, prompt: Mapping[str, float], answer: Mapping[str, float], vocab_size: int
) -> list[sections.Forecast]:
    """`prompt` and `answer` hold one request's tokens, `before` and `after`. Empty if the model does not fit."""
    shape = ModelShape(**deployment["shape"])
    gpu = Gpu(**deployment["gpu"])
    price = ServingPrice(deployment["price_per_hour"], deployment["requests_per_day"])
    rows: list[sections.Forecast] = []
    for concurrency in CONCURRENCIES:
        before = Roofline(shape, gpu, shape.n_head_rows).seconds(prompt["before"], answer["before"], concurrency)
        after = Roofline(shape, gpu, vocab_size).seconds(prompt["after"], answer["after"], concurrency)
        if not (before and after):
            return []
        money = price.money(before / concurrency, 1 - after / before)
        row: sections.Forecast = {
            "basis": "estimated",
            "gpu": gpu.name,
            "concurrency": concurrency,
            "time_saved": round(100 * (1 - after / before), 1),
            "control_seconds": _rounded(before),
            "seconds": _rounded(after),
            "control_requests_per_second": _rounded(concurrency / before),
            "requests_per_second": _rounded(concurrency / after),
            "control_per_month": money["control_per_month"] if money else None,
            "saved_per_month": money["saved_per_month"] if money else None,
        }
        rows.append(row)
    return rows
