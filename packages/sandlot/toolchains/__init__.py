"""`tools=`: finding the host's own toolchains, and showing them in a box without their credentials."""
