"""Gradient training by many workers, in rounds. Nothing here knows what moves the data."""
