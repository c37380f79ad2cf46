"""Exports, adapters and checkpoints."""
