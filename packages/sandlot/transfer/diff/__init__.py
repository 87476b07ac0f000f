"""Diff: finding what the box has changed in a pushed folder."""
