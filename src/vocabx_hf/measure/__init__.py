"""Measuring a trained model's answers."""
