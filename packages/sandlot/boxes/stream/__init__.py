"""Talking to the guest over one process's stdin and stdout."""
