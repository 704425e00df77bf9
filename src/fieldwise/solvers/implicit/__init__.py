"""ALS over all pairs of users and items, for data that says only who took what."""
