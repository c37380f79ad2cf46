"""Train `tokenizers`' own BpeTrainer on the base's words. `speed` times this as a process, beside a build."""

import gzip
import json
import sys

from tokenizers import Tokenizer, pre_tokenizers, trainers

# As large as a build's.
VOCAB_SIZE = 65_536


def train(tokenizer_file, corpus_file):
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=VOCAB_SIZE, initial_alphabet=alphabet, show_progress=False)
    with gzip.open(corpus_file, "rt", encoding="utf-8") as lines:
        texts = (json.loads(line)["text"] for line in lines)
        Tokenizer.from_file(tokenizer_file).train_from_iterator(texts, trainer)


if __name__ == "__main__":
    train(*sys.argv[1:])
