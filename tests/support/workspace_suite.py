"""Pydantic AI's suite for workspace backends, on the shipped backend, with every optional rule on."""

import functools
import inspect
from typing import ClassVar

import anyio
import pytest
from pydantic_ai.workspaces.conformance import WorkspaceBackendSuite

from sandlot import Sandbox
from sandlot_pydantic_ai import SandlotWorkspace


def _in_own_loop(rule):
    @functools.wraps(rule)
    def test(self, **fixtures):
        try:
            anyio.run(functools.partial(rule, self, **fixtures), backend=self.loop)
        except pytest.skip.Exception as skipped:
            pytest.fail(f"The suite skipped this rule: {skipped}")

    return test


class Suite(WorkspaceBackendSuite):
    """anyio's pytest plugin is off, so each rule is wrapped in a test that runs its own `loop`."""

    loop = "asyncio"
    create_args: ClassVar = {}

    @pytest.fixture(scope="class")
    @classmethod
    def workspaces(cls):
        # As root, the rule about permissions would be skipped.
        workspaces = SandlotWorkspace(namespace=cls.__name__, user="4321", **cls.create_args)
        yield workspaces
        for ref in anyio.run(workspaces.refs):
            Sandbox.remove(ref.id)

    @pytest.fixture(scope="class")
    @classmethod
    def shared_ref(cls, workspaces):
        backend = workspaces.backend()
        anyio.run(backend.working_dir, backend=cls.loop)
        return backend.ref

    @pytest.fixture
    def backend(self, workspaces, shared_ref):
        return workspaces.backend(shared_ref)

    @pytest.fixture
    def fresh_backend(self, workspaces):
        return workspaces.backend

    @pytest.fixture
    def attach_backend(self, workspaces):
        return workspaces.backend

    @pytest.fixture
    def destroy_environment(self, workspaces):
        return lambda backend: workspaces.destroy(backend.ref)


for _name, _rule in inspect.getmembers(WorkspaceBackendSuite, inspect.iscoroutinefunction):
    setattr(Suite, _name, _in_own_loop(_rule))
