"""A new data format, answer format, rule, method or export format is one entry, as docs/architecture.md shows."""

import sys
from types import SimpleNamespace

import regex
import toys

from vocabx_hf import VocabXTokenizerTrainer, registry
from vocabx_hf.corpus.examples import hosted
from vocabx_hf.protection import answer_formats
from vocabx_hf.protection.answer_formats import AnswerFormat
from vocabx_hf.tokenizer.checks import split_text
from vocabx_hf.vocabulary.methods import Selection
from vocabx_hf.vocabulary.methods.vocabx import policy


class Assignment(AnswerFormat):
    pattern = r"(?P<lead>(?P<key>\w+)=)(?P<value>[^;\n]+)"
    value_pattern = r"[^;\n]+"
    closing = ";"


def test_a_new_answer_format(monkeypatch):
    monkeypatch.setattr(answer_formats, "ANSWER_FORMATS", [*answer_formats.ANSWER_FORMATS, Assignment()])
    trainer = VocabXTokenizerTrainer(toys.tokenizer())
    new = trainer.train_from_iterator(toys.chat(f"Job {i}", f"size={('quite big', 'tiny')[i % 2]};") for i in range(60))
    assert trainer.report.decision_keys == ["size"]
    assert split_text(new, "size=quite big;") == ["size=", "quite big", ";"]


def test_a_new_method(monkeypatch):
    def choose(inputs):
        return Selection(*inputs.base.pruned(inputs.merge_tree.required), new_tokens=[])

    monkeypatch.setitem(sys.modules, "vocabx_hf.vocabulary.methods.bytes_only", SimpleNamespace(choose=choose))
    monkeypatch.setitem(registry.METHODS, "bytes", registry.Method("bytes_only"))
    assert len(VocabXTokenizerTrainer(toys.tokenizer(), method="bytes").train_from_iterator(toys.prose())) == 260


def test_a_new_export_format(vocabx, adapted_folder, tmp_path, monkeypatch):
    def export(request):
        request.output.write_text(request.folder.name)

    monkeypatch.setitem(sys.modules, "vocabx_hf.exporters.name", SimpleNamespace(export=export))
    monkeypatch.setitem(registry.EXPORT_FORMATS, "name", "name")
    assert vocabx("export", adapted_folder, "--format", "name", "-o", tmp_path / "out")[0] == 0
    assert (tmp_path / "out").read_text() == adapted_folder.name


def test_a_new_admission_rule(monkeypatch):
    def questions(repeats):
        return policy.Veto(repeats.n_uses_touching(repeats.atoms_with(regex.compile(r"\?"))) > 0)

    rows = [toys.chat(f"Job {i}", f"Part {i} is done. Shall I go on?") for i in range(60)]
    monkeypatch.setattr(policy, "RULES", (*policy.RULES, policy.Rule("questions", "It is a test.", questions)))
    for disabled, last in (((), "?"), (["questions"], " is done. Shall I go on?")):
        new = VocabXTokenizerTrainer(toys.tokenizer(), disabled_rules=disabled).train_from_iterator(rows)
        assert split_text(new, "Part 7 is done. Shall I go on?")[-1] == last


def test_a_new_data_format(monkeypatch):
    def rewrite(row):
        row["prompt"], row["completion"] = row.pop("asked"), row.pop("replied")

    entry = hosted.HostedFormat("A help desk's format", frozenset({"asked", "replied"}), rewrite)
    monkeypatch.setattr(hosted, "HOSTED_FORMATS", [*hosted.HOSTED_FORMATS, entry])
    assert toys.rows_of(toys.parsed([{"asked": "Hi\n", "replied": "Ho"}])) == [{"prompt": "Hi\n", "completion": "Ho"}]
