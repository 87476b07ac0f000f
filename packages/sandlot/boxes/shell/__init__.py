"""Commands and files through POSIX sh, for an image that has no Python. See docs/architecture.md."""
