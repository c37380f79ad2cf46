"""Parsing a row, in any known shape, into an example."""
