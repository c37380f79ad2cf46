"""Rendering the report and the card, checking a whole folder, and the Hub."""
