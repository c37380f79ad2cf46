"""What the data shows of decisions, copies, names and secrets."""
