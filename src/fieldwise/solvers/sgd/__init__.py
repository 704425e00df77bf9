"""Stochastic gradient descent (SGD, AdaGrad and FTRL): one training loop for every model.

`solver` has the plan of a fit, which calls `epochs`, then `workspace`, then `kernel`.
"""
