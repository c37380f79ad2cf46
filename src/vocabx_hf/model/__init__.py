"""Moving a model's rows and ids to a new vocabulary."""
