"""Primitives that every kernel builds on: compiling, vectors, rows, key lookup and threads."""
