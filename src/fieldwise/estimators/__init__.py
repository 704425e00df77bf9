"""The scikit-learn estimators: they check their arguments, and call plain functions."""
