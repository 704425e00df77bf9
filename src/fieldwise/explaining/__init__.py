"""Why a model scored as it did: Shapley values in closed form, and the parts that pairs play."""
