"""Training the new tokens' rows of the embedding and the head."""
