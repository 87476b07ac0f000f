"""Reading the host's git repository, and making a copy of it for the box."""
