"""Saving, loading and importing of models. docs/model-file.md describes the format."""
