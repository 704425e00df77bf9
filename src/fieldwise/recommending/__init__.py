"""A recommender of implicit feedback: from tables of interactions to lists of items."""
