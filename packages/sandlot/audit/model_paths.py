"""Recognises a request to the Messages API."""

import re

# Anthropic, Foundry and gateways; Bedrock; Vertex.
_PATH = re.compile(r"(/v1/messages/?|/invoke|/invoke-with-response-stream|(?i:(:|%3a)(stream)?rawPredict))$")


def is_for_model(method: object, path: object) -> bool:
    path = str(path)
    return method == "POST" and bool(_PATH.search(path)) and ("/model/" in path or "/invoke" not in path)
