"""Train on the splits that the model will meet, and not only on its own tokenizer's."""
