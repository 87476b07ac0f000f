"""The template that a sandbox starts from, which on E2B also fixes its cores and memory."""

import hashlib
import math
from dataclasses import dataclass
from typing import Literal, Self

import e2b

from sandlot import InvalidArgument, Limit, Unsupported
from sandlot.providers import ErrorMapper, RequestRejected, Spec

from .environment import SAVE_IMAGE_ENV

MIB = 1 << 20
_STEP = 128 * MIB
# Those of E2B's own base template.
_CORES, _MEGABYTES = 2, 512
_REMEDIES = {
    "disk": "a sandbox has the disk that the account's plan gives it",
    "pids": "E2B does not count a sandbox's processes",
}

Limits = dict[Literal["cpus", "memory", "disk", "pids"], Limit]


@dataclass(frozen=True, kw_only=True)
class Template:
    """A template or a snapshot, and the size that was asked for."""

    base: str = "base"
    image: str | None = None
    cores: int | None = None
    megabytes: int | None = None
    is_snapshot: bool = False

    @classmethod
    def plan(cls, spec: Spec) -> Self:
        for name, value in spec.limits.items():
            if value and name in _REMEDIES:
                raise Unsupported(f"The limit {name} can't be enforced: {_REMEDIES[name]}. Leave it out.")
        base = spec.options.get("template", "base")
        if not isinstance(base, str) or not base.strip():
            raise InvalidArgument(f"options['template'] must name an E2B template, not {base!r:.80}.")
        if spec.image and "template" in spec.options:
            raise InvalidArgument("Give image or options['template'], but not both.")
        cores = _round_up(spec, "cpus", 1, "whole cores")
        memory = _round_up(spec, "memory", _STEP, "steps of 128 MiB")
        megabytes = memory and memory // MIB
        if spec.snapshot:
            return cls(base=spec.snapshot["id"], cores=cores, megabytes=megabytes, is_snapshot=True)
        return cls(base=base.strip(), image=spec.image, cores=cores, megabytes=megabytes)

    @property
    def size(self) -> tuple[int, int]:
        """Its cores and megabytes, if sandlot builds it."""
        return self.cores or _CORES, self.megabytes or _MEGABYTES

    @property
    def name(self) -> str:
        if not self.needs_build:
            return self.base
        steps = (SAVE_IMAGE_ENV,) if self.image else ()
        made_from = self.base, self.image, *self.size, *steps
        return f"sandlot-{hashlib.sha256(repr(made_from).encode()).hexdigest()[:24]}"

    @property
    def needs_build(self) -> bool:
        """Whether sandlot builds it, the first time that the account wants it."""
        if self.is_snapshot or (self.base, self.image, self.size) == ("base", None, (_CORES, _MEGABYTES)):
            return False
        return bool(self.image or self.cores or self.megabytes)

    async def build(self, calls: ErrorMapper, account: e2b.ApiParams) -> None:
        empty = e2b.AsyncTemplate()
        if self.image:
            recipe = empty.from_image(self.image).run_cmd(SAVE_IMAGE_ENV, user="root")
        else:
            recipe = empty.from_template(self.base)
        cores, megabytes = self.size
        try:
            await calls.call(
                lambda: e2b.AsyncTemplate.build(
                    recipe, self.name, cpu_count=cores, memory_mb=megabytes, **account
                )
            )
        except RequestRejected as refusal:
            raise Unsupported(
                f"E2B could not build a template from {self.image or self.base!r} with cpus={cores} and "
                f"memory={megabytes} MiB ({refusal.reason}). Check the image, and the plan's sizes."
            ) from None

    def check(self, found: e2b.SandboxInfo) -> None:
        """Raise unless a sandbox has the size that was asked for. A snapshot keeps the size of its box."""
        for name, asked, got in (
            ("cpus", self.cores, found.cpu_count),
            ("memory", self.megabytes, found.memory_mb),
        ):
            if asked not in (None, got):
                raise Unsupported(
                    f"The limit {name} can't be enforced: what this box starts from has {found.cpu_count} "
                    f"cores and {found.memory_mb} MiB. Leave it out."
                )


def limits_of(found: e2b.SandboxInfo, spec: Spec) -> Limits:
    limits: Limits = {
        "cpus": Limit(value=found.cpu_count, enforcement="enforced", how="the VM's cores"),
        "memory": Limit(value=found.memory_mb * MIB, enforcement="enforced", how="the VM's memory"),
        "disk": Limit(how="the disk that the account's plan gives"),
        "pids": Limit(),
    }
    for name, asked in spec.limits.items():
        if asked and asked != limits[name].value:
            given = found.cpu_count if name == "cpus" else f"{found.memory_mb} MiB"
            limits[name] = Limit(value=asked, enforcement="approximate", how=f"rounded up to {given}")
    return limits


def command_memory(size: float) -> int:
    """How much commands may hold in a VM of this size before the guest kills the largest.

    E2B's daemon keeps back an eighth of what the kernel leaves, or 128 MiB if that is less. Past the rest,
    it stalls or kills any process, the guest included. So the guest must act first.
    """
    # An estimate of what the kernel and the guest take.
    left = size * 0.97 - 32 * MIB
    return int(max(left - min(left / 8, 128 * MIB), size / 2))


def _round_up(spec: Spec, name: Literal["cpus", "memory"], step: int, steps: str) -> int | None:
    value = spec.limits.get(name)
    if value is None:
        return None
    if value % step and not spec.approximate_limits:
        raise Unsupported(
            f"The limit {name} can't be enforced: E2B gives only {steps}. Choose such a value, or pass "
            "approximate_limits=True to have it rounded up."
        )
    return math.ceil(value / step) * step
