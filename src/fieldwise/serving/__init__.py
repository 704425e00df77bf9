"""Score one row at a time, with no data frame and without scikit-learn."""
