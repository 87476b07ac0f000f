"""What a box did: one timeline, written on the host, that outlives the box."""
