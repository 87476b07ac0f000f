"""Push: choosing the host's files, comparing them with the box's, and sending them."""
