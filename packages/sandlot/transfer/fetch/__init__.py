"""Fetch: bringing the commits that were made in a box to a branch of the pushed repository."""
