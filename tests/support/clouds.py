"""A stand-in for AWS, Google Cloud and Azure, under their real host names. It checks every credential.

It acts as the host's HTTPS proxy, and answers all that is sent through it. Use it only in `run_offline`.
"""

import base64
import hashlib
import hmac
import json
import os
import re
import secrets
import socket
import struct
import threading
import zlib
from datetime import UTC, datetime, timedelta
from http.server import ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, quote, urlsplit

from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding, rsa

from sandlot.network.proxy.authority import Authority
from sandlot_testing import ScriptedModel

from .servers import Handler

KEY_ID, SECRET_KEY = "AKIADUMMYDUMMYDUMMY0", "dummy/aws+secret/0123456789abcdefghijklm"
API_KEY, CLIENT_SECRET = "dummy-cloud-api-key-0123456789", "dummy-client-secret-0123456789"
TENANT = "11111111-2222-3333-4444-555555555555"
_SIGV4 = re.compile(
    r"AWS4-HMAC-SHA256 Credential=(\w+)/(\d{8}/[\w-]+/[\w-]+/aws4_request), ?"
    r"SignedHeaders=(\S+), ?Signature=(\w+)"
)


class Refusal(Exception):
    """A status and a message."""


class _Handler(Handler):
    def do_CONNECT(self):
        self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
        context = self.server.authority.context_for(self.path.rpartition(":")[0])
        self.request = context.wrap_socket(self.connection, server_side=True)
        self.setup()
        self.close_connection = False


class Clouds(ThreadingHTTPServer):
    """Serves `script` on all three clouds. Its tokens last for `lifetime` seconds, or until `expire`."""

    def __init__(self, script=("Hello.",), *, lifetime=3600):
        assert {name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))} == set()
        super().__init__(("127.0.0.1", 0), _Handler)
        self.model, self.lifetime = ScriptedModel(script), lifetime
        self.authority = Authority("of the clouds")
        self.seen, self.routes = [], {}
        self.calls, self.refused = [], []
        """The host and path of each model call that was accepted, and why each other one was not."""
        self.issued, self.signatures = [], []
        self.valid = {API_KEY}
        self.aws_keys = {KEY_ID: (SECRET_KEY, None)}
        self.logins_work = True
        self.echo = False
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        trusted = Path("trusted.pem").absolute()
        trusted.write_bytes(self.authority.certificate)
        bundles = dict.fromkeys(["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "AWS_CA_BUNDLE"], str(trusted))
        os.environ.update(bundles, HTTPS_PROXY=self.url)
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def expire(self):
        """Accept none of the tokens and temporary keys that were issued so far."""
        self.valid, self.aws_keys = {API_KEY}, {KEY_ID: (SECRET_KEY, None)}

    def credentials(self):
        return [KEY_ID, SECRET_KEY, API_KEY, CLIENT_SECRET, *self.issued, *self.signatures]

    def aws_role(self):
        """The variables for a profile that assumes a role, in the region eu-west-1."""
        Path.home().joinpath(".aws").mkdir(exist_ok=True)
        Path.home().joinpath(".aws/config").write_text(
            "[profile dev]\nregion = eu-west-1\nrole_arn = arn:aws:iam::123456789012:role/dev\n"
            f"source_profile = base\n[profile base]\naws_access_key_id = {KEY_ID}\n"
            f"aws_secret_access_key = {SECRET_KEY}\n"
        )
        return {"CLAUDE_CODE_USE_BEDROCK": "1", "AWS_PROFILE": "dev"}

    def google_account(self):
        self._google_key = rsa.generate_private_key(65537, 2048)
        form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        account = {
            "type": "service_account",
            "project_id": "my-project",
            "client_email": "agent@my-project.iam.gserviceaccount.com",
            "private_key": self._google_key.private_bytes(*form).decode(),
            "token_uri": "https://oauth2.googleapis.com/token",
        }
        Path("key.json").write_text(json.dumps(account))
        return {"CLAUDE_CODE_USE_VERTEX": "1", "GOOGLE_APPLICATION_CREDENTIALS": "key.json"}

    def azure_application(self):
        login = {"AZURE_TENANT_ID": TENANT, "AZURE_CLIENT_ID": "app", "AZURE_CLIENT_SECRET": CLIENT_SECRET}
        return {"CLAUDE_CODE_USE_FOUNDRY": "1", "ANTHROPIC_FOUNDRY_RESOURCE": "mine", **login}

    def otherwise(self, request):
        host, path = request.headers["Host"], urlsplit(request.path).path
        try:
            if host.startswith(("sts.", "oauth2.", "login.")):
                if not self.logins_work and request.command == "POST":
                    raise Refusal(400, f"invalid_grant for {dict(parse_qsl(request.body.decode()))}")
                request.answer(getattr(self, f"_{host.partition('.')[0]}")(request).encode())
            else:
                self._serve_model(request, host, path)
        except Refusal as refusal:
            self.refused.append(refusal.args[1])
            request.answer(
                json.dumps(dict.fromkeys(["error", "error_description"], refusal.args[1])).encode(),
                refusal.args[0],
            )

    def _issue(self):
        self.issued.append(f"dummy-token/{secrets.token_urlsafe(24)}")
        self.valid.add(self.issued[-1])
        return self.issued[-1]

    def _sts(self, request):
        self._check_sigv4(request, "sts")
        key_id, key, token = f"ASIA{secrets.token_hex(8).upper()}", self._issue(), self._issue()
        self.aws_keys[key_id] = key, token
        end = (datetime.now(UTC) + timedelta(seconds=self.lifetime)).isoformat()
        return (
            f"<AssumeRoleResponse><AssumeRoleResult><Credentials><AccessKeyId>{key_id}</AccessKeyId>"
            f"<SecretAccessKey>{key}</SecretAccessKey><SessionToken>{token}</SessionToken>"
            f"<Expiration>{end}</Expiration></Credentials></AssumeRoleResult></AssumeRoleResponse>"
        )

    def _oauth2(self, request):
        signed, _, signature = dict(parse_qsl(request.body.decode()))["assertion"].rpartition(".")
        raw = base64.urlsafe_b64decode(signature + "==")
        self._google_key.public_key().verify(raw, signed.encode(), padding.PKCS1v15(), hashes.SHA256())
        claims = json.loads(base64.urlsafe_b64decode(signed.partition(".")[2] + "=="))
        assert claims["scope"] == "https://www.googleapis.com/auth/cloud-platform"
        return json.dumps({"access_token": self._issue(), "expires_in": self.lifetime})

    def _login(self, request):
        root = f"https://login.microsoftonline.com/{TENANT}"
        if request.command == "GET":
            ends = {"authorization_endpoint": "authorize", "token_endpoint": "token"}
            found = {name: f"{root}/oauth2/v2.0/{end}" for name, end in ends.items()}
            return json.dumps({"issuer": f"{root}/v2.0", "metadata": [], **found})
        form = dict(parse_qsl(request.body.decode()))
        if (form["client_secret"], form["scope"]) != (
            CLIENT_SECRET,
            "https://cognitiveservices.azure.com/.default",
        ):
            raise Refusal(401, "invalid_client")
        return json.dumps(
            {"access_token": self._issue(), "expires_in": self.lifetime, "token_type": "Bearer"}
        )

    def _check_sigv4(self, request, service):
        """Signature Version 4, from AWS's description of it, and with none of botocore."""
        match = _SIGV4.fullmatch(request.headers.get("Authorization", ""))
        if not match or match[1] not in self.aws_keys:
            raise Refusal(403, "The security token included in the request is invalid")
        key_id, scope, names, signature = match.groups()
        secret, token = self.aws_keys[key_id]
        url = urlsplit(request.path)
        query = sorted((quote(name, ""), quote(value, "")) for name, value in parse_qsl(url.query))
        headers = "".join(f"{name}:{' '.join(request.headers[name].split())}\n" for name in names.split(";"))
        parts = [request.command, quote(url.path), "&".join(map("=".join, query)), headers, names]
        canonical = "\n".join([*parts, hashlib.sha256(request.body).hexdigest()])
        digest = hashlib.sha256(canonical.encode()).hexdigest()
        key = f"AWS4{secret}".encode()
        for part in (
            *scope.split("/"),
            f"AWS4-HMAC-SHA256\n{request.headers['X-Amz-Date']}\n{scope}\n{digest}",
        ):
            key = hmac.digest(key, part.encode(), "sha256")
        region = re.search(r"\.([a-z]+-[a-z]+-\d)\.", request.headers["Host"])
        expected = [region[1] if region else "us-east-1", service]
        if key.hex() != signature or scope.split("/")[1:3] != expected or "host" not in names.split(";"):
            raise Refusal(403, "The request signature we calculated does not match")
        if request.headers.get("X-Amz-Security-Token") != token:
            raise Refusal(403, "The security token is not this key's")
        self.signatures.append(signature)

    def _serve_model(self, request, host, path):
        given = request.headers.get("x-api-key") or request.headers.get("Authorization", "")
        if given.startswith("AWS4"):
            self._check_sigv4(request, "bedrock")
        elif given.removeprefix("Bearer ") not in self.valid:
            raise Refusal(401, "The token is not valid")
        self.calls.append((host, path))
        if self.echo:
            sent = json.dumps(dict(request.headers))
            request.answer(sent.encode(), 307, Location=f"https://elsewhere.test/{quote(given)}")
            return
        if "/inference-profiles" in path:
            request.answer(b'{"inferenceProfileSummaries": []}', Content_Type="application/json")
            return
        body = json.loads(request.body)
        is_event_stream = path.endswith("/invoke-with-response-stream")
        body["stream"] = body.get("stream", is_event_stream)
        key = {"x-api-key": self.model.api_key}
        response = self.model._respond("POST", "/v1/messages", key, json.dumps(body).encode())
        content = response.body if isinstance(response.body, bytes) else b"".join(response.body)
        kind = response.headers["content-type"]
        if is_event_stream and response.status == 200:
            content = b"".join(map(_frame, re.findall(rb"(?m)^data: (.*)", content)))
            kind = "application/vnd.amazon.eventstream"
        request.answer(content, response.status, Content_Type=kind)


def _frame(event):
    """One message of AWS's binary event stream."""
    fields = {b":event-type": b"chunk", b":content-type": b"application/json", b":message-type": b"event"}
    headers = b"".join(
        bytes([len(name)]) + name + struct.pack(">BH", 7, len(value)) + value
        for name, value in fields.items()
    )
    payload = json.dumps({"bytes": base64.b64encode(event).decode()}).encode()
    prelude = struct.pack(">II", len(headers) + len(payload) + 16, len(headers))
    message = prelude + struct.pack(">I", zlib.crc32(prelude)) + headers + payload
    return message + struct.pack(">I", zlib.crc32(message))
