"""Naming, unpacking and keeping images, for providers that have no container engine."""
