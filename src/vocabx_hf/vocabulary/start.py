"""All that is known before any row is read: the base, the model's shape and the checked options."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

from vocabx_hf.errors import VocabXError
from vocabx_hf.options import Options
from vocabx_hf.prices import ModelShape
from vocabx_hf.vocabulary.adapted import manifest_of
from vocabx_hf.vocabulary.base import Base
from vocabx_hf.vocabulary.learning import Learner
from vocabx_hf.vocabulary.origin import config_ids, load_tokenizer, side_config


class Start:
    def __init__(self, source: Any, options: Options, chat_template: str | None = None, config: Any = None) -> None:
        self.options, self.tokenizer = options, load_tokenizer(source)
        if manifest_of(self.tokenizer):
            raise VocabXError("This tokenizer is adapted already. Start from the base model's own tokenizer.")
        if chat_template:
            self.tokenizer = copy.deepcopy(self.tokenizer)
            self.tokenizer.chat_template = chat_template

        name = self.tokenizer.name_or_path
        config = side_config(name, "config.json") if config is None else config
        self.config = config if isinstance(config, Mapping) else config.to_dict()
        self.shape = ModelShape.from_config(self.config)
        backend = self.tokenizer.backend_tokenizer
        configs = {"generation": side_config(name, "generation_config.json"), **self.config}
        named = {backend.id_to_token(i) for _, ids in config_ids(configs) for i in ids} - {None}
        template = str(self.tokenizer.chat_template)
        named |= {token for token in self.tokenizer.get_added_vocab() if token in template}
        self.base = Base(backend, named | set(self.tokenizer.all_special_tokens))
        self.learner = Learner(self.base, options, self.shape)
