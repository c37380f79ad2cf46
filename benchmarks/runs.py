"""The settings of one fine-tune."""

from dataclasses import dataclass, field, replace

from benchmarks.models import MODELS


@dataclass(frozen=True)
class Run:
    model: str
    task: str
    n_examples: int
    epochs: int
    learning_rate: float
    seed: int = 0
    lora: bool = False
    is_control: bool = False
    """A control is the same script without the callback."""
    options: dict = field(default_factory=dict)
    """The callback's."""
    from_control: bool = False
    """Convert the trained control, with `teacher=`. It is a cheap way to try options of the second stage."""
    trainer_options: dict = field(default_factory=dict)
    """`SFTConfig`'s, for this run and not for its control: a conversion's own rate, say."""

    @property
    def name(self):
        parts = [self.model, self.task, f"{self.n_examples}x{self.epochs}", f"{self.learning_rate:g}"]
        parts += [flag for flag in ("lora", "from_control") if getattr(self, flag)]
        if self.is_control:
            parts.append("control")
        parts += [f"{name}={_as_text(value)}" for name, value in sorted(self.options.items())]
        parts += [f"{name}={_as_text(value)}" for name, value in sorted(self.trainer_options.items())]
        parts.append(f"seed{self.seed}")
        return "-".join(parts)

    @property
    def title(self):
        model = MODELS[self.model].title + (" with LoRA" if self.lora else "")
        return f"{model}, `{self.task}`, {self.n_examples:,} × {self.epochs}"

    @property
    def control(self):
        return replace(self, is_control=True, options={}, from_control=False, trainer_options={})


def _as_text(value):
    """For a file's name."""
    text = "+".join(map(str, value)) if isinstance(value, tuple | list) else str(value)
    return text.replace("/", "_")
