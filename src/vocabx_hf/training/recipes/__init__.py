"""The fine-tunes behind the commands, for those with no script of their own."""
