"""Crosses of columns for rows that are too many to sample.

A gradient solver fits an FM. One more pass sums, for each combination that a promising cross takes,
its rows, their targets and what the FM still gets wrong. A regression on held-out rows turns those
sums into weights.
"""
