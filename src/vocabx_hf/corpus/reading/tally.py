"""Count what a reading of the data leaves out, so that each kind of thing is said once."""

from __future__ import annotations

from collections.abc import Iterator

from vocabx_hf.corpus.examples.example import Chat, Example, Pair
from vocabx_hf.errors import VocabXError
from vocabx_hf.report import printable

NO_ANSWERS_ADVICE = "Add the answers; or if a model is fine-tuned for the task already, `vocabx distill` needs none."


class Tally:
    def __init__(self) -> None:
        self.n_examples = self.n_unwanted = self.n_unanswered = 0
        self._n_plain = self._n_run_together = self._n_unasked = 0
        self._unused: dict[str, None] = {}
        self._has_pairs = False

    def add(self, example: Example) -> bool:
        """Returns whether there is anything in the example to train on."""
        self.n_examples += 1
        self._has_pairs |= example.is_preferred
        self._unused.update(dict.fromkeys(example.unused))
        if not example.has_answer:
            self.n_unwanted += example.is_unwanted
            self.n_unanswered += not example.is_unwanted
            return False
        if isinstance(example, Chat):
            self._n_unasked += any(turn["role"] == "user" and not turn["content"] for turn in example.messages)
        elif isinstance(example, Pair) and example.completion is not None:
            self._n_unasked += not example.prompt.strip()
            seam = example.prompt[-1:] + example.completion[:1]
            self._n_plain += 1
            self._n_run_together += len(seam.strip()) == 2 and seam[0] not in ">]=(：" and seam[1] != "<"
        return True

    def check_has_answers(self, name: str, advice: str) -> None:
        """`advice` says how to have other columns read."""
        if self.n_examples and self.n_examples == self.n_unwanted + self.n_unanswered:
            cause = "each is marked as unwanted" if not self.n_unanswered else "no chat has an assistant turn to learn"
            unused = f" These columns were not read: {self._listed()}. {advice}" if self._unused else ""
            raise VocabXError(f"{name} has no answer to train on: {cause}. {NO_ANSWERS_ADVICE}{unused}")

    def notices(self, advice: str, chat_advice: str) -> Iterator[str]:
        """`advice` says how to have other columns read, and `chat_advice` how to use the chat template."""
        if self._has_pairs:
            yield "the examples are preference pairs: `chosen` is the answer, and `rejected` is not trained on."
        if self._unused:
            yield f"these columns are not read: {self._listed()}. {advice}"
        if self._n_unasked:
            yield f"{self._n_unasked:,} of {self.n_examples:,} examples have an empty prompt or user turn. Check them."
        if self._n_run_together > self._n_plain / 2:
            yield (
                "nothing separates the prompts from their answers, so the model cannot tell where a prompt ends. "
                f"{chat_advice}, or end each prompt with a line break."
            )

    def left_out(self) -> Iterator[str]:
        if self.n_unwanted:
            yield f"{self.n_unwanted:,} of {self.n_examples:,} examples are marked as unwanted, and are left out."
        if self.n_unanswered:
            yield f"{self.n_unanswered:,} of {self.n_examples:,} chats have no answer to train on, and are left out."

    def _listed(self) -> str:
        more = f" and {len(self._unused) - 30:,} more" if len(self._unused) > 30 else ""
        return ", ".join(f"`{printable(str(name))}`" for name in list(self._unused)[:30]) + more
