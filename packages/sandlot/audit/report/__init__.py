"""Presents a list of events as a text summary or an HTML page."""
