"""Mining, choosing and pruning tokens, and the tokenizer file that holds the result."""
