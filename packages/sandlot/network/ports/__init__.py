"""`box.expose`: a URL on the host for a server in the box, and who may use it."""
