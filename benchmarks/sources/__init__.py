"""A reader for each corpus. It takes its source's folder, and yields (split, row) pairs."""
