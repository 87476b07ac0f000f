"""Building a Dockerfile or a devcontainer. Each step runs in a box, and is cached as a snapshot."""
