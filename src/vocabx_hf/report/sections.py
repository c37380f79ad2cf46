"""The sections of vocabx_report.json. They are plain dicts at run time, and the JSON Schema is generated from them.

The keys are those of format 1. There, `rows` is the size of the vocabulary, except under `data`, where it counts
examples, and `fields` are roles. Keys that later releases add are not required.
"""

from typing import Any, Literal

from typing_extensions import NotRequired, TypedDict


class Figures(TypedDict):
    """Every section of figures says how they were found, and on what."""

    basis: Literal["measured", "estimated"]
    data: str


class Pair(TypedDict):
    before: int
    after: int


class Base(TypedDict):
    name: str
    on_hub: bool
    licence: dict[str, Any]


class Data(TypedDict):
    """Counts of examples."""

    rows: int
    duplicates: int
    skipped: int
    learnt_from: int
    held_out: int


class Size(Figures, Pair):
    kept: int
    new: dict[str, int]


class Tokens(Figures):
    requests: int
    total: Pair
    fields: dict[str, Pair]
    encoder: Literal["base", "words", "across_words", "fewest_tokens"]
    by_own_encoder: int | None
    saving_interval: NotRequired[list[float]]
    other_scripts: NotRequired[dict[str, float]]
    remaining: NotRequired[dict[str, float]]
    image_tokens: NotRequired[float]


class Cost(Figures):
    prices: dict[str, float | None]
    head_factor: float | None
    per_1000_requests: Pair
    fixed_system_saving_per_1000_requests: float | None
    learn_prompts_saving_per_1000_requests: NotRequired[float]
    training_seconds: NotRequired[float]


class Sources(Figures):
    points: dict[str, float]


class Curve(Figures):
    points: list[list[float]]


Kind = Literal["decision", "copy", "structure", "free"]


class ProtectedKey(TypedDict):
    key: str
    kind: Kind
    reason: str
    uses: int
    values: list[str]


class Protected(Figures):
    keys: list[ProtectedKey]


class Exceptions(Figures):
    crossed_boundaries: int
    crossed_values: int
    split_decisions: int


class ShownText(TypedDict):
    from_user: bool
    is_whole_answer: NotRequired[bool]
    before: list[str]
    after: list[str]


class Parameters(Figures, Pair):
    digest: NotRequired[str]


class Scores(TypedDict, total=False):
    exact_match: float | None
    valid_json: float | None
    decisions: dict[str, float | None]
    stopped: float | None


class Quality(Figures, Scores):
    control: None
    bits_per_byte: float
    generated_tokens_per_answer: NotRequired[float]
    text_in_new_tokens: NotRequired[float]
    spelt_out: NotRequired[float]
    partly_right: NotRequired[float]
    warnings: NotRequired[list[str]]


class Route(Figures):
    """The advice of `vocabx analyze`."""

    name: Literal["callback", "distill", "neither"]
    advice: str
    trained_saving: NotRequired[list[float]]
    """The least and the most of the answers' tokens that a trained model is estimated to save, as shares."""
    saving_with_distill: NotRequired[float]


Verdict = Literal["better", "same", "worse", "unclear"]


class Comparison(TypedDict):
    """One metric. `difference` is the adapted model's score less the control's."""

    metric: str
    examples: int
    control: float
    adapted: float
    difference: float
    interval: list[float]
    confidence: float
    verdict: Verdict
    reason: str
    wins: NotRequired[int]
    losses: NotRequired[int]
    passing_margin: NotRequired[float]


class KeyScore(TypedDict):
    """The share of answers that get a key right, in points. With a `label`, of those whose reference has it."""

    key: str
    label: NotRequired[str]
    answers: int
    control: float
    adapted: float


class Confusion(TypedDict):
    """How often each model wrote one label for another."""

    key: str
    expected: str
    written: str
    control: int
    adapted: int


class Disagreement(TypedDict):
    prompt: str
    reference: str
    control: str
    adapted: str


class Evaluation(Figures):
    """A verdict. In each pair, `before` is the control's."""

    verdict: Verdict
    reason: str
    answers: NotRequired[int]
    margin: float
    metrics: list[Comparison]
    generated_tokens: Pair
    unfinished: Pair
    disagreements: list[Disagreement]
    against: NotRequired[Literal["control", "baseline"]]
    data_digest: NotRequired[str]
    by_key: NotRequired[list[KeyScore]]
    by_label: NotRequired[list[KeyScore]]
    confusions: NotRequired[list[Confusion]]
    next_step: NotRequired[str]


class Spread(TypedDict):
    median: float
    min: float
    max: float


class ServedModel(TypedDict):
    engine: dict[str, Any]
    seconds_per_request: Spread | None
    requests_per_second: Spread | None
    latency_seconds: Spread | None
    first_token_seconds: Spread | None
    cost_per_1000_requests: Spread | None
    tokens_in: int
    tokens_cached: int | None
    tokens_out: int
    outcomes: dict[str, int]
    quality: Scores


class Money(TypedDict):
    """Estimated from the measured times, in the currency of the run's `price_per_hour`."""

    requests_per_day: int
    control_per_month: float
    saved_per_month: float
    training_cost: float | None
    payback_days: float | None


class Deployment(TypedDict):
    """What the forecast assumes."""

    shape: dict[str, Any]
    gpu: dict[str, Any]
    price_per_hour: float | None
    requests_per_day: int | None


class Forecast(TypedDict):
    """Serving with so many requests at once. `time_saved` is in percent, and the seconds are to a whole answer."""

    basis: Literal["estimated"]
    gpu: str
    concurrency: int
    time_saved: float
    control_seconds: float
    seconds: float
    control_requests_per_second: float
    requests_per_second: float
    control_per_month: float | None
    saved_per_month: float | None


class Serving(Figures):
    """One run of `vocabx bench`."""

    backend: str
    batch_size: int
    speculation: bool
    prefix_caching: bool | None
    label: str
    finished: bool
    price_per_hour: float | None
    control: ServedModel
    adapted: ServedModel
    time_saved: Spread | None
    seconds_per: dict[str, float | None] | None
    prices: dict[str, float | None] | None
    estimated_time_saved: float | None
    money: NotRequired[Money]
    miscounted_prompts: NotRequired[int]
