"""Look after one trainer once its vocabulary is swapped: resuming, exporting, scoring, the card and the push."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from transformers.trainer_utils import get_last_checkpoint

from vocabx_hf.errors import VocabXError, first_line
from vocabx_hf.folders import ADAPTER_FILES
from vocabx_hf.measure.quality import measure_quality, rows_within
from vocabx_hf.model.hardware import is_sharded
from vocabx_hf.model.remap import unwrapped
from vocabx_hf.progress import say
from vocabx_hf.publish.hub import push_folder
from vocabx_hf.publish.rendering import write_report
from vocabx_hf.training import lora
from vocabx_hf.training.new_rows import NewRows
from vocabx_hf.vocabulary.adapted import MANIFEST_KEY, manifest_of
from vocabx_hf.vocabulary.origin import side_config


class Run:
    """Takes over four methods of the trainer object. Its class is left alone."""

    def __init__(self, trainer: Any, tokenizer: Any, eval_rows: Sequence[Any] = ()) -> None:
        self._trainer, self._tokenizer, self._eval_rows = trainer, tokenizer, eval_rows
        self._train, self._save_model = trainer.train, trainer.save_model
        self._output = Path(trainer.args.output_dir)
        self._tags = {"trl", "sft"}
        trainer.train, trainer.save_model = self.train, self.save_model
        trainer.create_model_card, trainer.push_to_hub = self.create_model_card, self.push_to_hub
        self._has_adapter = trainer.model is not unwrapped(trainer.model)
        if self._has_adapter:
            lora.train_token_tables(trainer.model)
        self._new_rows = NewRows(trainer)
        trainer.add_callback(self._new_rows)

    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **keywords: Any) -> Any:
        checkpoint = resume_from_checkpoint
        if checkpoint is True:
            checkpoint = get_last_checkpoint(self._output)
        if checkpoint and Path(checkpoint).is_dir():
            theirs = side_config(str(checkpoint), "tokenizer_config.json").get(MANIFEST_KEY, {})
            if theirs.get("fingerprint") != manifest_of(self._tokenizer)["fingerprint"]:
                raise VocabXError(
                    f"The checkpoint {checkpoint} was made with another vocabulary, so its rows mean other tokens. "
                    "Resume with the data, options and vocabx version that made it, or start afresh."
                )
        if self._tokenizer.vocabx_report:
            self._tokenizer.vocabx_report.forget_measurements()
        try:
            result = self._train(resume_from_checkpoint, *arguments, **keywords)
        finally:
            self._new_rows.release()
        self._export(self._output)
        self._score()
        if self._trainer.args.push_to_hub:
            self._push(self._output)
        self._trainer.accelerator.wait_for_everyone()
        return result

    def _score(self) -> None:
        """Put the trained model's quality in the report. The model is saved by now, and no fault here is fatal."""
        trainer, tokenizer, report = self._trainer, self._tokenizer, self._tokenizer.vocabx_report
        if not (self._eval_rows and report and trainer.args.should_save) or is_sharded(trainer):
            return
        was_training = trainer.model.training
        try:
            if rows := rows_within(self._eval_rows, tokenizer, trainer.args.max_length):
                say(f"scoring the model on {len(rows):,} evaluation rows, for the report.")
                measure_quality(trainer.model, tokenizer, rows, report)
                for warning in report.quality.get("warnings", ()):
                    say(warning)
                self._write_report(self._output)
        except Exception as error:  # Memory, above all.
            say(f"the model is saved, but could not be scored: {first_line(error)}. Use `vocabx bench` on the folder.")
        finally:
            trainer.model.train(was_training)

    def save_model(self, output_dir: Any = None, _internal_call: bool = False) -> None:
        """A checkpoint is saved as ever. Any other save is an export, which stock loaders read."""
        if _internal_call:
            self._save_model(output_dir, _internal_call=True)
            return
        folder = Path(output_dir or self._output)
        self._export(folder)
        if self._trainer.args.push_to_hub:
            self._push(folder)

    def create_model_card(self, *_: Any, tags: str | Iterable[str] | None = None, **__: Any) -> None:
        """TRL's would overwrite README.md at each checkpoint. Ours is written with each export."""
        self._tags |= {tags} if isinstance(tags, str) else set(tags or ())
        if tags and (self._output / "tokenizer.json").exists():
            self._write_report(self._output)

    def push_to_hub(self, commit_message: str | None = None, *_: Any, **keywords: Any) -> str | None:
        self.create_model_card(tags=keywords.get("tags"))
        self._export(self._output)
        return self._push(self._output, {"message": commit_message, **keywords})

    def _export(self, folder: Path) -> None:
        trainer = self._trainer
        model = unwrapped(trainer.model)
        whole = not (is_sharded(trainer) or getattr(model, "is_quantized", False))
        # Trainer turns the cache off, and a served model wants it on.
        text_config = model.config.get_text_config()
        used_cache, text_config.use_cache = getattr(text_config, "use_cache", True), True
        try:
            if not (self._has_adapter and whole):
                self._save_model(str(folder), _internal_call=True)
            elif trainer.args.should_save:
                lora.merged_copy(trainer.model).save_pretrained(folder)
                trainer.processing_class.save_pretrained(folder)
        finally:
            text_config.use_cache = used_cache
        if trainer.args.should_save:
            # The pickled arguments hold the Hub token, and an old adapter would be applied on top.
            for name in ("training_args.bin", *(ADAPTER_FILES if whole else ())):
                (folder / name).unlink(missing_ok=True)
            self._write_report(folder)
            if self._has_adapter and not whole:
                say(f"sharded or quantised weights are not merged: {folder} holds an adapter for {model.name_or_path}.")

    def _write_report(self, folder: Path) -> None:
        if self._tokenizer.vocabx_report and self._trainer.args.should_save:
            write_report(self._tokenizer.vocabx_report, folder, self._tags)

    def _push(self, folder: Path, asked: Mapping[str, Any] | None = None) -> str | None:
        args, asked = (
            self._trainer.args,
            {name: value for name, value in (asked or {}).items() if value is not None},
        )
        if not self._trainer.is_world_process_zero():
            return None
        address = push_folder(
            folder,
            self._trainer.hub_model_id or args.hub_model_id or self._output.absolute().name,
            private=asked.get("private", args.hub_private_repo is not False),
            token=asked.get("token", args.hub_token),
            revision=asked.get("revision", args.hub_revision),
            message=asked.get("message"),
        )
        say(f"pushed {address}")
        return address
