"""Turns users' tables and matrices into `Rows`."""
