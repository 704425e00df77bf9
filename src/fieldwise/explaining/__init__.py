"""Explain a model's scores: exact Shapley values, and the interaction effects of pairs.

The players of the Shapley game are *groups* of features: those of an input column, or of a field.
`background` summarises the rows that an explanation compares with. `attribution`, `crosses` and
`trees` attribute the terms of the score; `shapley` and `interactions` add those up; `reports` makes
tables.
"""
