import gc
import os
import sys

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", OMP_NUM_THREADS="1", HF_DATASETS_DISABLE_PROGRESS_BARS="1")

import pytest
import toys
from hypothesis import settings

from vocabx_hf import VocabXTokenizerTrainer, resize_and_remap_embeddings
from vocabx_hf.cli import main
from vocabx_hf.publish.rendering import write_report

settings.register_profile("quick", max_examples=100, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


def pytest_collection_finish():
    """Each trainer collects garbage, which would otherwise walk all that torch and transformers made on import."""
    gc.freeze()


@pytest.fixture(autouse=True, scope="module")
def _frozen_imports():
    """The same for what a module's tests import."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _no_plots(monkeypatch):
    """Drawing takes longer than training a tiny model. The fixtures that tests share are made first, with plots."""
    monkeypatch.setattr("vocabx_hf.publish.plots.draw", lambda *_: "<svg/>")


@pytest.fixture
def vocabx(monkeypatch, capsys):
    """Run the command in this process. Returns (exit code, standard output, standard error)."""

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["vocabx", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def base_folder(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("base"), toys.tokenizer()
    toys.model(tokenizer).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (folder / "README.md").write_text("---\nlicense: apache-2.0\n---\nA base model.\n")
    return folder


@pytest.fixture(scope="session")
def data_file(tmp_path_factory):
    return toys.write_examples(tmp_path_factory.mktemp("data") / "tickets.jsonl", toys.tickets())


@pytest.fixture(scope="session")
def adapted_folder(tmp_path_factory):
    """A whole adapted folder. Copy it before changing it."""
    folder, base = tmp_path_factory.mktemp("adapted"), toys.tokenizer("llama")
    model = toys.model(base)
    trainer = VocabXTokenizerTrainer(base, vocab_size=1024, model_config=model.config)
    new = trainer.train_from_iterator(toys.tickets())
    resize_and_remap_embeddings(model, base, new).save_pretrained(folder)
    new.save_pretrained(folder)
    write_report(trainer.report, folder)
    return folder


@pytest.fixture
def bench_in_process(monkeypatch):
    """`bench` gives each model a process, which takes longer to start than a tiny model does to answer."""
    from vocabx_hf.measure.backends.local import TransformersBackend

    monkeypatch.setattr(
        "vocabx_hf.measure.backends.worker.Worker", lambda name, engine, *_: TransformersBackend(name, engine)
    )
