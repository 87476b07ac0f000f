"""Finding the cluster and its credentials. All of this blocks: a kubeconfig may name a program to run."""

import contextlib
import logging
import os
import ssl
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from sandlot import AuthFailed, Unavailable, printable

_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


@dataclass(frozen=True, kw_only=True)
class Address:
    """Where a box is. It is noted with the box, which must not be lost when the user changes context."""

    kubeconfig: str
    """Paths, joined as in KUBECONFIG. Empty for the account of the pod that this process is in."""
    context: str
    namespace: str


@dataclass(frozen=True, kw_only=True)
class Login:
    """An API server's URL, and the credentials for it."""

    server: str
    token: str = field(repr=False)
    request: dict[str, Any] = field(repr=False)
    """The arguments that every request of aiohttp's needs."""


def locate(
    kubeconfig: str | None = None, context: str | None = None, namespace: str | None = None
) -> Address:
    """Find a cluster and a namespace. What is left out comes from the environment, then as in kubectl."""
    import yaml

    named = kubeconfig or os.environ.get("KUBECONFIG")
    context = context or os.environ.get("SANDLOT_KUBERNETES_CONTEXT")
    namespace = namespace or os.environ.get("SANDLOT_KUBERNETES_NAMESPACE")
    wanted = named or "~/.kube/config"
    paths = [Path(part).expanduser().absolute() for part in wanted.split(os.pathsep) if part]
    paths = [path for path in paths if path.is_file()]
    if not paths:
        if not (named or context) and os.environ.get("KUBERNETES_SERVICE_HOST") and _OWN_NAMESPACE.is_file():
            return Address(
                kubeconfig="", context="", namespace=namespace or _OWN_NAMESPACE.read_text().strip()
            )
        raise Unavailable(f"There is no kubeconfig at {wanted}. Set KUBECONFIG to your cluster's.")

    # The client would take the last file's current context. kubectl takes the first's.
    namespaces: dict[str, str] = {}
    for path in paths:
        try:
            config = yaml.safe_load(path.read_bytes()) or {}
            context = context or config.get("current-context")
            for each in config.get("contexts") or ():
                namespaces.setdefault(each["name"], each["context"].get("namespace") or "default")
        except (OSError, yaml.YAMLError, AttributeError, KeyError, TypeError) as error:
            # YAML's own message quotes the file, which holds keys.
            why = getattr(error, "strerror", None) or "it is not a valid kubeconfig"
            raise Unavailable(f"{path} can't be used: {why}. Try `kubectl config view`.") from None
    if not context or context not in namespaces:
        lack = f"no context {context!r}" if context else "no current context"
        choices = ", ".join(map(str, namespaces)) or "there are none"
        raise Unavailable(f"{wanted} has {lack}. Name one in options['context']: {choices}.")
    joined = os.pathsep.join(map(str, paths))
    return Address(kubeconfig=joined, context=context, namespace=namespace or namespaces[context])


def is_set_up() -> bool:
    """Whether the user has a kubeconfig, or has named one."""
    return bool(os.environ.get("KUBECONFIG")) or Path("~/.kube/config").expanduser().exists()


def log_in(address: Address) -> Login:
    import kubernetes

    config: Any = kubernetes.config
    found: Any = kubernetes.client.Configuration()
    try:
        if address.kubeconfig:
            with _raising_plugin_errors():
                config.load_kube_config(address.kubeconfig, address.context, found)
        else:
            config.load_incluster_config(found)
        tls = ssl.create_default_context(cafile=found.ssl_ca_cert)
        # Older clusters' authorities lack extensions that Python 3.13 asks for, and kubectl does not.
        tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
        if not found.verify_ssl:
            tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
        if found.cert_file:
            tls.load_cert_chain(found.cert_file, found.key_file)
    except Exception as error:
        whose = f"the context {address.context!r}" if address.kubeconfig else "this pod's service account"
        why = printable(str(error))[:800].rstrip(".")
        raise AuthFailed(f"The credentials of {whose} can't be used: {why}. Try them with kubectl.") from None
    token = (found.api_key.get("BearerToken") or "").strip()
    request = {
        "ssl": tls,
        "headers": {"Authorization": token} if token else {},
        "proxy": _proxy(found),
    }
    if found.tls_server_name:
        request["server_hostname"] = found.tls_server_name
    return Login(server=found.host, token=token.removeprefix("Bearer "), request=request)


@contextlib.contextmanager
def _raising_plugin_errors() -> Iterator[None]:
    """Raise a credential plugin's failure. The client only logs it, and goes on without credentials."""
    thread, failures = threading.get_ident(), list[str]()

    def keep(record: logging.LogRecord) -> bool:
        is_failure = threading.get_ident() == thread and record.funcName == "_load_from_exec_plugin"
        if is_failure:
            failures.append(record.getMessage())
        return not is_failure

    logging.root.addFilter(keep)
    try:
        yield
    finally:
        logging.root.removeFilter(keep)
    if failures:
        # At a terminal the plugin writes its own message there, and the client trips over the lack of one.
        detail = "" if "NoneType" in failures[0] else f" ({failures[0]})"
        raise AuthFailed(f"its credential plugin failed{detail}")


def _proxy(found: Any) -> str | None:
    from requests.utils import get_environ_proxies

    if found.proxy and found.proxy not in os.environ.values():
        return str(found.proxy)
    url = urlsplit(found.host)
    if url.hostname in ("localhost", "127.0.0.1", "::1"):
        return None
    # Unlike the standard library, this understands the address ranges that clusters put in NO_PROXY.
    proxies: dict[str, str] = get_environ_proxies(found.host)
    return proxies.get(url.scheme)
