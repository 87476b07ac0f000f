from support.workspace_suite import Suite


class TestUnderAsyncio(Suite):
    loop = "asyncio"


class TestUnderTrio(Suite):
    loop = "trio"
