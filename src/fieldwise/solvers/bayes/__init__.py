"""Gibbs sampling, and alternating least squares, which is the same sweep without the noise.

Every likelihood is brought to a Gaussian one, in which row r has a *residual* e and a *precision*
ω. Each *effect*, a part of the score, is then drawn given the others, and updates the residuals:

    keyed.py     a weight for each value of a column, or of a cross of two or three columns
    loose.py     weights of real-valued and multi-valued features
    factors.py   the factors

A weight's prior mean is a regression on its *parents*: its column's mean, trends in its count and
value, and side features. `export.py` folds all that into ordinary weights.
"""
