"""How Daytona's servers speak. Every body, in and out, passes through a model that its SDK ships."""

import json
from datetime import UTC, datetime

from aiohttp import web
from daytona.v2._gen import api as models
from pydantic import ValidationError

from hosted.stand_ins import backing

KEY = f"dtn_{backing.KEY}"
_TAG = {"ETag": '"1"'}
_FAULTS = {
    "auth": (401, "UNAUTHORIZED", "invalid credentials", {}),
    "permission": (403, "FORBIDDEN", "the key lacks a permission", {}),
    "feature": (403, "FEATURE_NOT_ENABLED", "secrets are not enabled", {"feature": "secrets"}),
    "hold": (403, "SANDBOX_ABUSE_HOLD", "the organization is under review", {}),
    "quota": (429, "LIMIT_EXCEEDED", "too many sandboxes", {"limit": "max_concurrent_sandboxes"}),
    "rate_limit": (429, "RATE_LIMITED", "too many requests", {"retry_after_seconds": 0}),
    "unavailable": (502, "BAD_GATEWAY", "bad gateway", {}),
}


class Refusal(Exception):
    def __init__(self, status, code, message, more=(), source="DAYTONA_API"):
        self.status = status
        self.body = {"code": code, "message": message, "source": source, **dict(more)}


def route(service, op, handler, *, check):
    """`check(request)` raises unless the request may be made."""

    async def handle(request):
        try:
            await request.read()
            async with service.call(op):
                check(request)
                answer = await handler(request)
        except backing.Fault as fault:
            refusal = Refusal(*_FAULTS[fault.kind])
        except Refusal as error:
            refusal = error
        else:
            if callable(answer):
                return await answer()
            return web.Response(status=204) if answer is None else web.json_response(answer, headers=_TAG)
        if refusal.body["source"] == "DAYTONA_API":
            models.ErrorBody.from_dict(refusal.body)
        return web.json_response(refusal.body, status=refusal.status)

    return handle


def bearer(request):
    return request.headers.get("Authorization", "").removeprefix("Bearer ")


async def parsed(request, model):
    body = await request.json()
    known = {field.alias or name for name, field in model.model_fields.items()}
    if unknown := set(body) - known:
        raise Refusal(400, "BAD_REQUEST", f"unknown fields: {sorted(unknown)}")
    try:
        model.from_dict(body)
    except ValidationError as error:
        raise Refusal(400, "BAD_REQUEST", str(error)) from None
    return body


def checked(model, **body):
    model.from_json(json.dumps(body))
    return body


def stamp(seconds):
    return datetime.fromtimestamp(seconds, UTC).isoformat()
