"""Containers, through the API that Docker and Podman share. See docs/docker.md."""

from .provider import DockerProvider, GvisorProvider, KataProvider, PodmanProvider

__all__ = ["DockerProvider", "GvisorProvider", "KataProvider", "PodmanProvider"]
