"""A new vocabulary as one value: its tokenizer, its manifest and its report."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from vocabx_hf.errors import VocabXError
from vocabx_hf.hints import FastTokenizer
from vocabx_hf.report import FORMAT_VERSION, Report, visible
from vocabx_hf.tokenizer import checks
from vocabx_hf.tokenizer.adapted import wrap
from vocabx_hf.tokenizer.loading import load_tokenizer, repo_config, repo_file, stored_report
from vocabx_hf.tokenizer.manifest import MANIFEST_KEY, extends, manifest_of


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: FastTokenizer
    report: Report

    def __post_init__(self) -> None:
        self.tokenizer.vocabx_report = self.report

    @property
    def manifest(self) -> dict[str, Any]:
        return manifest_of(self.tokenizer)

    @classmethod
    def load(cls, folder: str | os.PathLike[str], base: Any, exclude: Sequence[str] = ()) -> Vocabulary:
        """The vocabulary in a folder or a checkpoint, for use with the model whose tokenizer is `base`."""
        name = os.fspath(folder)
        manifest = repo_config(name, "tokenizer_config.json").get(MANIFEST_KEY)
        report, file = stored_report(name), repo_file(name, "tokenizer.json")
        if not (manifest and report and file):
            raise VocabXError(
                f"{name} holds no vocabx tokenizer with its report. Name a folder that `vocabx build` wrote."
            )
        if manifest["format_version"] > FORMAT_VERSION:
            raise VocabXError(f"{name} was written by a newer release. Upgrade vocabx-hf.")
        backend = load_tokenizer(file).backend_tokenizer
        backend.no_padding()
        backend.no_truncation()
        if backend.get_vocab_size() < manifest["n_rows"] or any(checks.as_built(manifest, backend)):
            raise VocabXError(f"The tokenizer.json in {name} has changed since it was built. Build it again.")
        if not _built_on(backend, report, base):
            raise VocabXError(
                f"The vocabulary in {name} was built on another base ({report.base['name']}), so its tokens have no "
                "embeddings in this model. Build it again with this model as --model."
            )
        for token in report.new_tokens:
            if any(string in token.text for string in exclude):
                raise VocabXError(
                    f"The vocabulary in {name} is used as it is, and its token {visible(token.text)} holds an "
                    "excluded string. Build it again with --exclude."
                )
        tokenizer = wrap(backend, like=base)
        tokenizer.init_kwargs[MANIFEST_KEY] = manifest
        if template := repo_file(name, "chat_template.jinja"):
            tokenizer.chat_template = tokenizer.chat_template or template.read_text(encoding="utf-8")
        report.forget_measurements()
        return cls(tokenizer, report)


def _built_on(backend: Any, report: Report, base: Any) -> bool:
    """The base must have the size that the report gives, the tokens that were kept, and the merges among those."""
    if manifest_of(base) and extends(backend, base.backend_tokenizer):
        return True  # It has grown from that one.
    vocab = base.get_vocab()
    if len(base) != report.rows["before"] or len(vocab.keys() & backend.get_vocab().keys()) < report.rows["kept"]:
        return False
    if report.tokens["encoder"] != "base":
        return True
    ours, theirs = (json.loads(each.to_str())["model"].get("merges", ()) for each in (backend, base.backend_tokenizer))
    return {(left, right) for left, right in ours if left + right in vocab} <= set(map(tuple, theirs))
