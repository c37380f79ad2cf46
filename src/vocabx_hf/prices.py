"""What a token costs to serve, by its role in the request and the size of the LM head."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from numbers import Real
from typing import Any

from vocabx_hf.errors import VocabXError

ROLES = ("system", "user", "tool", "assistant", "text")
GENERATED_ROLES = ("assistant", "text")
# What configs call the number of experts in a layer.
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


@dataclass(frozen=True)
class Prices:
    """The relative cost of one token in each role of a request. Only the ratios matter.

    >>> Prices(assistant=30).of("assistant")
    30
    """

    system: float = 1
    user: float = 1
    tool: float = 1
    assistant: float = 7.4
    head_row: float | None = None
    """What one row of the LM head adds to an answer token. By default it is estimated from the model's shape."""

    def __post_init__(self) -> None:
        prices = {name: price for name, price in asdict(self).items() if name != "head_row" or price is not None}
        for name, price in prices.items():
            if isinstance(price, bool) or not isinstance(price, Real) or not 0 <= float(price) < math.inf:
                raise VocabXError(f"The price {name}={price!r} is not usable. Pass a number, 0 or more.")
        if not any(map(self.of, ROLES[:-1])):
            raise VocabXError("Every price is 0, so no token saves anything. Give one role a price above 0.")

    def of(self, field: str) -> float:
        """The price of a token in the role that `field` names. Plain text has one price throughout."""
        return 1 if field == "text" else getattr(self, field)


@dataclass(frozen=True)
class ModelShape:
    """The weights that are multiplied for each generated token: the layers, then a row of the head a token."""

    hidden_size: int
    n_layer_parameters: int
    n_head_rows: int
    tied: bool
    n_layers: int
    n_cached_values: int
    """What each token adds to the KV cache."""
    n_idle_parameters: int = 0
    """Those of the experts that a token is not routed to."""
    routed_share: float = 1
    """The share of the experts that it is routed to."""

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> ModelShape | None:
        """Estimate the shape from the contents of a `config.json`; None if it does not give the sizes."""
        text = {**config, **(config.get("text_config") or {})}
        hidden = text.get("hidden_size") or text.get("n_embd")
        n_layers = text.get("num_hidden_layers") or text.get("n_layer")
        n_heads = text.get("num_attention_heads") or text.get("n_head")
        if not (hidden and n_layers and n_heads and text.get("vocab_size")):
            return None
        head_size = text.get("head_dim") or hidden // n_heads
        n_kv_heads = text.get("num_key_value_heads") or n_heads
        attention = 2 * hidden * head_size * (n_heads + n_kv_heads)
        width = text.get("moe_intermediate_size") or text.get("intermediate_size")
        expert = 3 * hidden * width if isinstance(width, int) else 8 * hidden * hidden
        n_routed = text.get("num_experts_per_tok") or 1
        n_experts = next((text[key] for key in _EXPERT_COUNTS if isinstance(text.get(key), int)), 0)
        n_experts = max(n_experts, n_routed)
        return cls(
            hidden_size=hidden,
            n_layer_parameters=n_layers * (attention + n_routed * expert),
            n_head_rows=text["vocab_size"],
            tied=bool(text.get("tie_word_embeddings", True)),
            n_layers=n_layers,
            n_cached_values=2 * n_layers * n_kv_heads * head_size,
            n_idle_parameters=n_layers * (n_experts - n_routed) * expert,
            routed_share=n_routed / n_experts,
        )

    def n_read_parameters(self, batch: float) -> float:
        """The layers' weights that one step reads. Each further token may be routed to experts that no other was."""
        return self.n_layer_parameters + self.n_idle_parameters * (1 - (1 - self.routed_share) ** (batch - 1))

    def n_parameters(self, vocab_size: int) -> int:
        return self.n_layer_parameters + vocab_size * self.hidden_size * (1 if self.tied else 2)


def row_share(prices: Prices, shape: ModelShape | None) -> float | None:
    """The share of a generated token's price that one row of the head accounts for, if that can be known."""
    if prices.head_row is not None and prices.assistant:
        return prices.head_row / prices.assistant
    return shape.hidden_size / (shape.n_layer_parameters + shape.n_head_rows * shape.hidden_size) if shape else None


def head_factor(prices: Prices, shape: ModelShape | None, n_base_tokens: int, vocab_size: int) -> float | None:
    """What a generated token costs with a head of `vocab_size`, as a share of what it did, if that can be known."""
    share = row_share(prices, shape)
    return None if share is None else max(1 - share * ((shape.n_head_rows if shape else n_base_tokens) - vocab_size), 0)


def cost(n_tokens: Mapping[str, float], prices: Prices, head_factor: float = 1) -> float:
    """The cost of so many tokens in each role. `head_factor` scales the generated ones.

    >>> cost({"user": 10, "assistant": 2}, Prices(assistant=5))
    20
    """
    return sum(n * prices.of(role) * (head_factor if role in GENERATED_ROLES else 1) for role, n in n_tokens.items())
