"""The keeper's side of a box's network namespace, which has no device but loopback."""
