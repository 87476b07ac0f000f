"""A project's environment: what is pushed and installed at `create`, and what a cached setup depends on."""
