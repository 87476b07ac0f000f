"""Boxes that are pods in a Kubernetes cluster. See docs/kubernetes.md."""

from importlib.util import find_spec

if not (find_spec("kubernetes") and find_spec("aiohttp")):
    raise ImportError(
        "the Kubernetes client is not installed. In your sandlot clone: pip install '.[kubernetes]'"
    )

from .provider import KubernetesProvider

__all__ = ["KubernetesProvider"]
