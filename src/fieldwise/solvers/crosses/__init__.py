"""Feature crosses as both solvers use them: grouping rows by key, screening and target encoding."""
