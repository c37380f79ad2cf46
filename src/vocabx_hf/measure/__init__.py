"""Measuring what a trained model answers, and what that costs."""
