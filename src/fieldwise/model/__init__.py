"""A fitted model: its weights, the interaction terms that turn them into scores, and its loss."""
