"""The time and memory of every public operation."""
