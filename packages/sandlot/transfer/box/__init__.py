"""Talking to the transfer's process in the box, whose answers are not trusted."""
