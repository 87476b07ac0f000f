"""Moving files between the host and a box: push, pull, diff, apply and undo.

A baseline records what both sides had at the last push or apply. A stamp is a file's mode, size, times
and inode (see `guest.sync_wire`). A `check` parameter is called during long work, and raises to stop it.
"""
