"""Training in two stages: a plain fine-tune, and then the new vocabulary on that model's own answers."""
