"""A plugin for Axolotl's YAML: `plugins: [vocabx_hf.training.integrations.axolotl.VocabXPlugin]`."""

from __future__ import annotations

import shlex
from typing import Any

from axolotl.integrations.base import BasePlugin

from vocabx_hf.errors import VocabXError
from vocabx_hf.hints import Model
from vocabx_hf.tokenizer.loading import repo_config
from vocabx_hf.tokenizer.manifest import MANIFEST_KEY
from vocabx_hf.training.callback import VocabXCallback


class VocabXPlugin(BasePlugin):
    def register(self, cfg: dict[str, Any]) -> None:
        """Axolotl tokenizes before it has a model or a trainer, so the vocabulary must be in the folder already."""
        base = str(cfg["base_model"])
        if MANIFEST_KEY not in repo_config(base, "config.json"):
            data = next((each["path"] for each in cfg.get("datasets") or () if "path" in each), "DATA")
            command = shlex.join(["vocabx", "adapt", "--model", base, "--data", data, "--epochs", "0", "-o", "swapped"])
            raise VocabXError(f"{base} has no task vocabulary yet. Run `{command}`, and set `base_model: swapped`.")
        if cfg.get("tokenizer_type") not in (None, "AutoTokenizer"):
            raise VocabXError("The base's own tokenizer class would give wrong ids. Remove `tokenizer_type`.")

    def add_callbacks_pre_trainer(self, cfg: Any, model: Model) -> list[VocabXCallback]:
        return [VocabXCallback()]
