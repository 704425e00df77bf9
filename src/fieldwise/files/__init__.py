"""Read users' data files and write predictions."""
