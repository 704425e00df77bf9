"""The rows that benchmarks run on: read or generated, then encoded alike for every tool."""
