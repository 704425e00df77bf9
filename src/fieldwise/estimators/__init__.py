"""The scikit-learn estimators: they check input and delegate."""
