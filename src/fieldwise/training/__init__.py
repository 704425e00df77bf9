"""From settings and any source of rows to a `Job`, and the parts that all solvers share."""
