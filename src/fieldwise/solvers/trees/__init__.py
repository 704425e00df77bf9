"""Boosted oblivious trees: the learner of crosses over ranges, which the default fit stacks."""
