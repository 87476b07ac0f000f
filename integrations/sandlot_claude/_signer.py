"""The program that adds a cloud's credentials to the model's requests, on the host. See `Secret.from_signer`.

It is run as a script, with a cloud's name, and for Bedrock its region. The vendors' libraries find the login,
and renew it as it expires.
"""

import json
import os
import re
import sys
from collections.abc import Callable
from typing import Any, NamedTuple
from urllib.parse import urlsplit

# With these, a request could call another method than its path names, or bill another project.
_DROPPED = re.compile(r"authorization|x-(amz|goog|ms|http-method|method|original|rewrite)-.*", re.IGNORECASE)
# Google takes a method, a key or a project from the query too. These are all that Claude's CLI sends.
_QUERY = re.compile(r"(beta|type|nextToken|maxResults)=.*|")
_SECRET_NAME = re.compile(r"(SECRET|TOKEN|PASSWORD|_KEY)$")


class Credential(NamedTuple):
    """The headers that authorize one request, and what in them must be masked."""

    headers: dict[str, str]
    secrets: list[str]
    signature: str = ""


# From a request's method, its URL and its body's hash.
Authorize = Callable[[str, str, str], Credential]


def bedrock(region: str) -> Authorize:
    from botocore.auth import SigV4Auth
    from botocore.awsrequest import AWSRequest
    from botocore.exceptions import NoCredentialsError
    from botocore.session import Session

    def find() -> Any:
        session = Session()
        # For the calls that assume a role. botocore does not read AWS_REGION, as the CLI does.
        session.set_config_variable("region", region)
        if found := session.get_credentials():
            return found
        raise NoCredentialsError

    credentials = find()

    def authorize(method: str, url: str, body_sha256: str) -> Credential:
        nonlocal credentials
        if credentials.method in ("shared-credentials-file", "config-file"):
            # botocore reads these once, but many login tools put short-lived keys there.
            credentials = find()
        keys = credentials.get_frozen_credentials()
        # The small model may be in a region of its own.
        named = re.match(r"https://bedrock(?:-runtime)?\.([a-z0-9-]+)\.amazonaws\.com[:/]", url)
        request = AWSRequest(method, url, {"X-Amz-Content-SHA256": body_sha256})
        SigV4Auth(keys, "bedrock", named[1] if named else region).add_auth(request)
        signature = request.headers["Authorization"].rpartition("=")[2]
        return Credential(dict(request.headers), list(filter(None, keys[:3])), signature)

    return authorize


def vertex() -> Authorize:
    import google.auth
    from google.auth.transport.requests import Request

    transport = Request()
    credentials: Any = google.auth.default(["https://www.googleapis.com/auth/cloud-platform"], transport)[0]

    def authorize(*_: str) -> Credential:
        if not credentials.valid:
            credentials.refresh(transport)
        headers: dict[str, str] = {}
        credentials.apply(headers)
        return Credential(headers, [credentials.token])

    return authorize


def foundry() -> Authorize:
    from azure.identity import DefaultAzureCredential, get_bearer_token_provider

    provide = get_bearer_token_provider(
        DefaultAzureCredential(), "https://cognitiveservices.azure.com/.default"
    )

    def authorize(*_: str) -> Credential:
        token = provide()
        return Credential({"Authorization": f"Bearer {token}"}, [token])

    return authorize


_CLOUDS: dict[str, tuple[Callable[..., Authorize], str]] = {
    "Bedrock": (bedrock, "Run `aws sso login`, or set AWS_PROFILE, AWS's keys or AWS_BEARER_TOKEN_BEDROCK."),
    "Vertex": (vertex, "Run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS."),
    "Foundry": (foundry, "Run `az login`, or set ANTHROPIC_FOUNDRY_API_KEY."),
}


def answer(authorize: Authorize, request: dict[str, Any]) -> dict[str, object]:
    if not all(map(_QUERY.fullmatch, urlsplit(request["url"]).query.split("&"))):
        return {"refused": "its query has a parameter that no model call needs"}
    credential = authorize(request["method"], request["url"], request["body_sha256"])
    kept = [header for header in request["headers"] if not _DROPPED.fullmatch(header[0])]
    return {**credential._asdict(), "headers": [*kept, *credential.headers.items()]}


def reason(error: Exception) -> str:
    """Return what `error` says, fit for a log. A service's refusal may quote what it was sent."""
    text = str(error)
    for name, value in os.environ.items():
        if _SECRET_NAME.search(name) and len(value) >= 8:
            text = text.replace(value, f"[{name}]")
    return " ".join(text.split())[:1500] or type(error).__name__


def main(cloud: str, *arguments: str) -> None:
    # A library, or a program that it runs, may print or prompt. It must not get these two streams.
    with open(os.dup(0), "rb") as requests, open(os.dup(1), "w", encoding="ascii") as answers:
        nothing = os.open(os.devnull, os.O_RDWR)
        os.dup2(nothing, 0)
        os.dup2(nothing, 1)
        log_in, advice = _CLOUDS[cloud]
        try:
            authorize = log_in(*arguments)
            # Only a use shows that a login has expired. Nothing is sent to this URL.
            first = authorize("POST", "https://localhost/", "")
            print(json.dumps({"secrets": first.secrets}), file=answers, flush=True)
            for line in requests:
                print(json.dumps(answer(authorize, json.loads(line))), file=answers, flush=True)
        except Exception as error:
            message = f"The host has no working login for {cloud}. {advice} The reason: {reason(error)}"
            print(json.dumps({"error": message}), file=answers, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
