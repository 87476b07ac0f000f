"""The host's side of a box: the interface that providers implement, and ready-made implementations."""
