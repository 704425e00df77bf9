"""Top-N recommendation: implicit-feedback ALS, retrieval and ranking measures."""
