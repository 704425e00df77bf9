"""Benchmarks that run fieldwise beside other tools. They are not part of the installed package."""
