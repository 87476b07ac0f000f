"""The keeper, which owns a live box. Handles talk only to a keeper, and only on the I/O thread."""
