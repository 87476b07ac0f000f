"""Moving files across a box's boundary: push, pull, diff and apply."""
