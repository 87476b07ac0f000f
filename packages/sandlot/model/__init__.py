"""The values that all layers share, and the checks that make them from arguments."""
