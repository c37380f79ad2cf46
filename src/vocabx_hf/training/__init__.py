"""Swapping the vocabulary inside TRL's SFTTrainer, and exporting what it trains."""
