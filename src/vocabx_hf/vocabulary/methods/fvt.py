"""Fast Vocabulary Transfer (Gee et al. 2022): a new subword vocabulary, trained on the task's text.

Tokens that the base has too keep their rows, and `model.remap` gives each of the others the mean of its pieces.
"""

from vocabx_hf.vocabulary.choice import Choice
from vocabx_hf.vocabulary.methods.task import Task
from vocabx_hf.vocabulary.methods.word_bpe import WordBpe


def choose(task: Task) -> Choice:
    bpe = WordBpe(task, task.count())
    n_merges = len(bpe.merges)
    return Choice(bpe.tokens(n_merges), bpe.merges, bpe.new_tokens(n_merges), encoder="words")
