"""Turn what a user names as data (a file, a folder, a glob, a saved or Hub data set) into checked examples."""

from __future__ import annotations

import glob
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from vocabx_hf.corpus.examples import Chat, Example, Pair
from vocabx_hf.corpus.examples.shapes import AmbiguousLabelError, UnknownShapeError, names_a_shape, parse_example
from vocabx_hf.corpus.examples.values import as_flag, from_arrow
from vocabx_hf.corpus.reading.files import DOCUMENT_FORMATS, RECORD_FORMATS, ReadOptions, format_of, read_file
from vocabx_hf.corpus.reading.listing import data_files, files_in
from vocabx_hf.corpus.rendering.render import Renderer
from vocabx_hf.errors import VocabXError, first_line
from vocabx_hf.hints import DataSet
from vocabx_hf.progress import warn
from vocabx_hf.report import printable

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_COLUMN_FLAGS = (
    "Name the ones to read with --messages-column, with --text-column, or with --prompt-column and --completion-column."
)
_CHAT_FLAG = "--chat puts a prompt, its answer and any `system` column through the model's chat template"
# These say something of a prompt and its answer, whatever those two are called.
_COMPANIONS = ("system", "system_prompt", "tools", "functions", "chat_template_kwargs", "kto_tag", "image", "images")
# Skipping is advised only where it would lose at most this share of the data.
_FEW_BAD = 0.1

NO_ANSWERS_ADVICE = "Add the answers; or if a model is fine-tuned for the task already, `vocabx distill` needs none."


@dataclass
class Source:
    """Parsed examples. A bad example is an error that says where it is, unless `skip_bad_rows` counts it.

    What is left out (files, columns, examples with no answer to train on) is named in a warning, once.
    """

    name: str
    columns: Mapping[str, str] = field(default_factory=dict)
    """The user's names for `text`, `messages`, `prompt` and `completion`."""
    config: str | None = None
    split: str = "train"
    skip_bad_rows: bool = False
    encoding: str | None = None
    n_skipped: int = 0
    chat: bool = False
    """Whether a plain prompt and its answer go through the chat template."""
    whole_files: bool = False
    """Whether a .txt file is one example, and not one a line."""
    prompts_alone: bool = False
    """Whether an example needs no answer."""
    renderer: Callable[[], Renderer] | None = None
    """Gives the model's renderer, so that a chat which its template cannot write is a bad example too."""
    said: set[str] = field(default_factory=set)
    """The warnings given so far. Sources that share it do not repeat each other."""

    def __post_init__(self) -> None:
        self._renderer: Renderer | None = None
        path = Path(self.name)
        if (path / "state.json").exists() or (path / "dataset_dict.json").exists():
            self._files = []
        elif path.is_dir():
            self._files = files_in(path, self.split, self._say)
        elif path.exists():
            self._files = [path]
        else:
            matches = map(Path, glob.glob(self.name, recursive=True))  # noqa: PTH207
            self._files = sorted(match for match in matches if not match.is_dir())
            if self._files:
                self._files = data_files(self._files, self.name, self._say)
            elif not _HUB_ID.fullmatch(self.name) or format_of(path) in (*RECORD_FORMATS, ".txt", ".md"):
                raise VocabXError(f"There is no file {self.name}. Give a file, a folder, a glob or a Hub data set.")

    def __iter__(self) -> Iterator[Example]:
        self.n_skipped = 0
        tally = Tally()
        first_error = None
        examples = self._examples()
        for example in examples:
            if not isinstance(example, VocabXError):
                if tally.add(example) or self.prompts_alone:
                    yield example
            elif self.skip_bad_rows:
                self.n_skipped += 1
                first_error = first_error or example
            else:
                raise VocabXError(f"{example} {_how_many_more(examples, tally.n_examples)}".rstrip()) from example
        if first_error and not tally.n_examples:
            raise VocabXError(f"None of the {self.n_skipped:,} examples can be read. {first_error}") from first_error
        if self.prompts_alone:
            tally.n_unwanted = tally.n_unanswered = 0
        tally.check_has_answers(self.name, _COLUMN_FLAGS)
        notices = tally.notices(_COLUMN_FLAGS, "Give --chat to use the model's chat template")
        for notice in (*notices, *tally.left_out(), *(self._renderer.notices() if self._renderer else ())):
            self._say(notice)

    def _say(self, message: str) -> None:
        if message not in self.said:
            self.said.add(message)
            warn(message)

    def _examples(self) -> Iterator[Example | VocabXError]:
        for name, place, record in self._records():
            try:
                example = self._parsed(record, Path(name).parent if self._files else Path())
                if example.has_empty_answer:
                    raise VocabXError("The answer is empty, which would teach the model to say nothing.")
            except AmbiguousLabelError as error:
                raise VocabXError(f"{name}, {place}: {error}") from error
            except VocabXError as error:
                advice = f" {_COLUMN_FLAGS} {_CHAT_FLAG}." if isinstance(error, UnknownShapeError) else ""
                yield VocabXError(f"{name}, {place}: {error}{advice}")
                continue
            if self.renderer and isinstance(example, Chat) and example.has_answer:
                self._renderer = self._renderer or self.renderer()
                try:
                    self._renderer.check(example)
                except VocabXError as error:
                    yield VocabXError(f"{name}, {place}: {error}")
                    continue
            yield example

    def _records(self) -> Iterator[tuple[Any, str, Any]]:
        options = ReadOptions(self._is_header, self._say, self.encoding, self.split, self.whole_files)
        for path in self._files:
            place = None
            for place, record in read_file(path, options):
                yield path, place, record
            if place is None and format_of(path) not in DOCUMENT_FORMATS:
                self._say(f"{path} holds no example.")
        if not self._files:
            for number, record in enumerate(rows_of(self._data_set()), 1):
                yield self.name, f"row {number}", record

    def _data_set(self) -> Any:
        import datasets

        try:
            if not Path(self.name).exists():
                return datasets.load_dataset(self.name, self.config, split=self.split)
            saved = datasets.load_from_disk(self.name)
            return saved[self.split] if isinstance(saved, Mapping) else saved
        except Exception as error:  # `datasets` raises a dozen unrelated kinds.
            raise VocabXError(
                f"{self.name} is no file, and the data set of that name has not loaded ({first_line(error)}). "
                "Check the name, --data-config and --split."
            ) from error

    def _is_header(self, names: Iterable[str]) -> bool:
        """`names` may be an object, whose values then help to tell its format."""
        row = {_folded(name): names[name] if isinstance(names, Mapping) else None for name in names}
        if self.columns:
            return set(map(_folded, self.columns.values())) <= row.keys()
        return names_a_shape(row) or (self.prompts_alone and bool(row.keys() & {"prompt", "instruction"}))

    def _parsed(self, record: Any, folder: Path) -> Example:
        if isinstance(record, VocabXError):
            raise record
        if not isinstance(record, Mapping):
            return parse_example(record, chat=self.chat, folder=folder)
        given = {_folded(name): value for name, value in record.items()}
        columns, others = self._chosen(given, record) if self.columns else (given, [])
        example = parse_example(columns, chat=self.chat, prompts_alone=self.prompts_alone, folder=folder)
        # In a file, a table's `false` and a 0 may be such a mark too.
        if "label" in example.unused and any(example.turns()) and as_flag(columns["label"]) is False:
            raise AmbiguousLabelError(columns["label"])
        if not (example.unused or others):
            return example
        spellings = {_folded(name): name for name in record}
        return replace(example, unused=[spellings.get(name, name) for name in (*others, *example.unused)])

    def _chosen(self, given: dict[str, Any], record: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
        """The columns that the user has named, under our names, and the names of those that are then not read."""
        named = {ours: _folded(theirs) for ours, theirs in self.columns.items()}
        for ours, theirs in self.columns.items():
            if given.get(named[ours]) is None:
                raise VocabXError(f"There is no value in a column {theirs!r}. The columns are {list(record)}.")
        if "text" in named and isinstance(given[named["text"]], (list, Mapping)):
            raise VocabXError(
                f"The column {self.columns['text']!r} holds a list or an object, and --text-column reads text. If it "
                "holds chats, name it with --messages-column."
            )
        rest = {name: value for name, value in given.items() if name not in named.values() and value not in (None, "")}
        companions = {name: rest.pop(name) for name in _COMPANIONS if name in rest}
        return {ours: given[theirs] for ours, theirs in named.items()} | companions, list(rest)


def rows_of(data_set: DataSet) -> Iterator[Any]:
    """The rows of a `datasets` data set, without the nulls that Arrow fills in."""
    features = getattr(data_set, "features", None)
    if not features:
        return iter(data_set)
    schema = features.arrow_schema
    return (from_arrow(row, schema) for row in with_encoded_images(data_set))


def with_encoded_images(data_set: DataSet) -> Any:
    """A view of a data set that does not decode its images at each reading."""
    from datasets import Image, List

    features = getattr(data_set, "features", None) or {}
    for name, encoded in (("image", Image(decode=False)), ("images", List(Image(decode=False)))):
        if features.get(name) in (Image(), List(Image())):
            data_set = data_set.cast_column(name, encoded)
    return data_set


def _folded(name: str) -> str:
    return name.strip().casefold()


def _how_many_more(rest: Iterator[Example | VocabXError], n_good: int) -> str:
    """Skipping is a cure for a few bad examples. Where there are many, it would lose much of the data."""
    n_bad = 1
    with suppress(VocabXError):
        for example in rest:
            n_bad += isinstance(example, VocabXError)
            n_good += not isinstance(example, VocabXError)
        count = f"{n_bad:,} of {n_bad + n_good:,} examples cannot be read"
        if n_bad <= _FEW_BAD * (n_bad + n_good) or (n_bad == 1 and n_good >= 3):
            return f"({count}; --skip-bad-rows leaves such examples out.)"
        return f"({count}.)" if n_bad + n_good > 1 else ""
    return ""


class Tally:
    """Count what a reading of the data leaves out, so that each kind of thing is said once."""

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
