"""The teacher: a frozen model with the base's vocabulary, and its likeliest tokens at each place in an answer."""

from __future__ import annotations

import copy
import hashlib
import os
import uuid
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import release_memory
from safetensors.torch import load_file, save_file
from torch.nn.utils.rnn import pad_sequence

from vocabx_hf.errors import VocabXError
from vocabx_hf.hints import FastTokenizer, Model
from vocabx_hf.model.hardware import attention_for_any_shape, has_shards
from vocabx_hf.model.head import map_logits
from vocabx_hf.model.loading import load_for_answering
from vocabx_hf.model.remap import unwrapped
from vocabx_hf.report.digests import digest
from vocabx_hf.tokenizer.loading import load_tokenizer, repo_file
from vocabx_hf.tokenizer.manifest import is_adapted
from vocabx_hf.training.distillation.alignment import Aligned
from vocabx_hf.training.distributed.processes import on_all, run_on_main, say

N_LIKELIEST = 32
Targets = dict[str, torch.Tensor]
"""`ids` and `probabilities`, a row for each position."""


class Teacher:
    def __init__(self, source: Any, cache: Any, student: Any, tokenizer: FastTokenizer, device: torch.device) -> None:
        """`student` and `tokenizer` are as they are before any swap. `cache` is a folder for the outputs, or None."""
        self._name = os.fspath(source) if isinstance(source, (str, os.PathLike)) else None
        if not (self._name or isinstance(source, torch.nn.Module)):
            raise VocabXError(f"teacher is a {type(source).__name__}. Pass a model, or its folder or Hub id.")
        self._given: Any = (
            None if self._name else copy.deepcopy(source) if unwrapped(source) is unwrapped(student) else source
        )
        self._device, self._model, self.cache = device, None, cache and Path(cache)
        self.tokenizer = self._own_tokenizer(tokenizer).backend_tokenizer

        model = self._loaded()
        n_tokens = self.tokenizer.get_vocab_size(with_added_tokens=False)
        if has_shards(model) or len(unwrapped(model).get_input_embeddings().weight) < n_tokens:
            raise VocabXError(
                "The teacher must be whole in each process, and have the base's vocabulary. Use a fine-tune of the "
                "same base; under ZeRO-3, load it before the trainer's config is made, and pass the model."
            )
        self._digest = digest(model.parameters())
        if not on_all(run_on_main(lambda: self._digest) == self._digest):
            raise VocabXError("The processes loaded different teachers. Turn cpu_ram_efficient_loading off.")
        until = "while its outputs are computed" if cache else "all through training; teacher_cache= would free it"
        say(f"the teacher takes {model.get_memory_footprint() / 1e9:.2f} GB on {device} in each process, {until}.")

    def _own_tokenizer(self, students: Any) -> Any:
        name = self._name or unwrapped(self._given).name_or_path
        own = load_tokenizer(name) if repo_file(name, "tokenizer_config.json") else copy.copy(students)
        if is_adapted(own):
            raise VocabXError("The teacher needs the base's vocabulary and tokenizer. Name a plain fine-tune's folder.")
        theirs, ours = (each.backend_tokenizer.get_vocab(with_added_tokens=False) for each in (own, students))
        if is_adapted(students):  # All but the new tokens must be the teacher's.
            fits = len(ours.keys() - theirs.keys()) < len(ours) / 2
        else:
            fits = all(own.convert_tokens_to_ids(token) == i for token, i in ours.items() if token not in theirs)
            fits = fits and all(ours.get(token, i) == i for token, i in theirs.items())
        if not fits:
            raise VocabXError(
                f"The teacher, {name}, has another vocabulary than the model. Use a fine-tune of its base."
            )
        return own

    def _loaded(self) -> Any:
        if self._model is None and self._name:
            self._model = load_for_answering(self._name, self._device)
        elif self._model is None:
            self._model = self._given.to(self._device) if _can_move(self._given) else self._given
        return self._model.eval()

    def release(self) -> None:
        """Free the device. The teacher is loaded again if it is needed."""
        if self._given is not None and _can_move(self._given):
            self._given.cpu()
        self._model = None
        release_memory()

    def targets(self, texts: Sequence[Aligned]) -> list[Targets]:
        """From the cache where it has them. They do not depend on the student's vocabulary."""
        paths = [self._path(text) for text in texts]
        missing = [i for i, path in enumerate(paths) if not (path and path.exists())]
        fresh = dict(zip(missing, self._compute([texts[i] for i in missing]), strict=True)) if missing else {}
        for i, targets in fresh.items():
            if path := paths[i]:
                path.parent.mkdir(parents=True, exist_ok=True)
                draft = path.with_suffix(f".{uuid.uuid4().hex}.part")  # Several processes may write the same.
                save_file(targets, draft)
                draft.replace(path)
        return [fresh.get(i) or load_file(path) for i, path in enumerate(paths)]

    def _path(self, text: Aligned) -> Path | None:
        name = hashlib.sha256(repr((self._digest, text.ids, text.positions)).encode()).hexdigest()[:32]
        return self.cache / name[:2] / f"{name[2:]}.safetensors" if self.cache else None

    @torch.no_grad()
    def _compute(self, texts: Sequence[Aligned]) -> list[Targets]:
        model = self._loaded()
        ids = pad_sequence([torch.tensor(text.ids[: text.positions[-1]]) for text in texts], batch_first=True)
        wanted = torch.zeros_like(ids, dtype=torch.bool)
        for row, text in zip(wanted, texts, strict=True):
            row[torch.tensor(text.positions) - 1] = True
        n_tokens = self.tokenizer.get_vocab_size()

        def likeliest(logits: torch.Tensor, _: int) -> tuple[torch.Tensor, torch.Tensor]:
            top = logits[:, :n_tokens].topk(N_LIKELIEST)
            return top.indices.int().cpu(), top.values.softmax(dim=1).cpu()

        # The padding comes last, where no wanted position can see it.
        with attention_for_any_shape():
            call = partial(model, input_ids=ids.to(model.device), use_cache=False)
            _, chunks = map_logits(model, call, wanted, likeliest)
        sizes = [len(text.positions) for text in texts]
        parts = (torch.cat(column).split(sizes) for column in zip(*chunks, strict=True))
        return [{"ids": a.clone(), "probabilities": b.half()} for a, b in zip(*parts, strict=True)]


def _can_move(model: Model) -> bool:
    """Accelerate's hooks on a model that it has split would stay on the old devices."""
    return not getattr(model, "is_quantized", False) and len(set(getattr(model, "hf_device_map", {}).values())) <= 1
