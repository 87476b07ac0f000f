"""Reaching a keeper in another process, over a Unix socket."""
