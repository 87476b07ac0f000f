"""One proxied connection from a box: HTTP, TLS, dialling out, and masking of secrets."""
