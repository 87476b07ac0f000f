"""The options that `harbor run --ek NAME=VALUE` takes."""

from typing import Any

from harbor.environments.options import EnvironmentOptions
from pydantic import Field, field_validator


class SandlotOptions(EnvironmentOptions):
    """The options of `SandlotEnvironment`. A list may be given as text with commas."""

    provider: str | None = Field(default=None, description="The sandlot provider. By default, automatic.")
    min_isolation: str | None = Field(default=None, description="The weakest isolation level to accept.")
    public_network: list[str] = Field(
        default=["public"], description="What a build, and a phase with a public network, can reach."
    )
    deny: list[str] = Field(default=[], description="What no box can reach, whatever its task says.")
    pids: int = Field(default=4096, description="The maximum number of processes and threads in a box.")
    keep: bool = Field(default=False, description="Stop a trial's boxes at its end, and keep their files.")
    audit: str | None = Field(default=None, description='"processes" or "off", as in Sandbox.create.')
    options: dict[str, Any] = Field(default={}, description="Settings that are specific to the provider.")

    @field_validator("public_network", "deny", mode="before")
    @classmethod
    def _split(cls, value: object) -> object:
        return [word.strip() for word in value.split(",")] if isinstance(value, str) else value
