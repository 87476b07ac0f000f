"""The keys of `create(options=...)`, and their checks."""

import os
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ByteSize, Field, JsonValue, ValidationError

from sandlot import InvalidArgument

# They say where and when a pod runs, and none can weaken it.
_Placement = Literal[
    "affinity",
    "imagePullSecrets",
    "nodeSelector",
    "priorityClassName",
    "schedulerName",
    "tolerations",
    "topologySpreadConstraints",
]


def _plain(value: Any) -> Any:
    if isinstance(value, timedelta):
        return value.total_seconds()
    return os.fspath(value) if isinstance(value, Path) else value


_Seconds = Annotated[float, BeforeValidator(_plain), Field(gt=0, lt=2**31)]


class Options(BaseModel, frozen=True):
    """A Kubernetes box's options. docs/kubernetes.md explains each."""

    kubeconfig: Annotated[str | None, BeforeValidator(_plain)] = None
    context: str | None = None
    namespace: str | None = Field(None, pattern=r"^[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?$")
    runtime_class: str | None = None
    network_policy: Literal["verify", "trust", "ignore"] = "verify"
    user: int | None = Field(None, ge=0, lt=2**31)
    requests: dict[Literal["cpu", "memory", "ephemeral-storage"], str | float] = {}
    pod: dict[_Placement, JsonValue] = {}
    deadline: _Seconds | None = None
    start_timeout: _Seconds = 300
    max_snapshot: ByteSize = Field(ByteSize(8 << 30), gt=0)
    pushed_as: str | None = Field(None, pattern=r"^[\w][\w.:/@-]*$")

    @classmethod
    def of(cls, given: Mapping[str, object]) -> Self:
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            first = error.errors()[0]
            raise InvalidArgument(
                f"options[{first['loc'][0]!r}] can't have {first['input']!r:.80}. {first['msg']}."
            ) from None
