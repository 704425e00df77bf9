"""Primitives for kernels: compiling, SIMD vectors, rows, a hash table, memory and threads."""
