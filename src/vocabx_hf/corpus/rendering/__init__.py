"""Putting an example through the model's chat template."""
