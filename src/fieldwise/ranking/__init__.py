"""Top-N lists: finding them, measuring them, and the models that give them."""
