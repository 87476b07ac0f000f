"""What a box may reach, and the proxy on the host that is its only way there."""
