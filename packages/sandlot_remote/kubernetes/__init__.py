"""Boxes that are pods in a Kubernetes cluster. See docs/kubernetes.md."""

from importlib.util import find_spec

from sandlot import Unavailable

if not (find_spec("kubernetes") and find_spec("aiohttp")):
    raise Unavailable(
        "The kubernetes provider needs its client. In your sandlot clone: pip install '.[kubernetes]'"
    )

from .provider import KubernetesProvider

__all__ = ["KubernetesProvider"]
