"""A Compose file's services, each in a box."""
