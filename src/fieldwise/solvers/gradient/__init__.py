"""Stochastic gradient training: one epoch loop for every model and update rule."""
