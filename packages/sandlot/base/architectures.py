"""The names that OCI images give to CPU architectures, by the names that the kernel gives them."""

ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
