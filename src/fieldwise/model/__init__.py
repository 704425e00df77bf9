"""What a fitted model is: weights, the terms that turn them into scores, losses and the file."""
