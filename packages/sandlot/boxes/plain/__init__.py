"""File operations for boxes that have no guest, built on a `Disk`."""
