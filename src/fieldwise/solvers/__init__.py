"""Solvers turn encoded rows into weights. A new one is a module and an entry in `SOLVERS`."""
