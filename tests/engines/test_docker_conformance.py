from typing import ClassVar

import pytest

from engines.cell import PYTHON
from sandlot_testing import ProviderConformance
from sandlot_testing.conformance._isolation import hog


class OnTheTestImage(ProviderConformance):
    create_args: ClassVar = {"image": PYTHON}


@pytest.mark.engine("docker")
class TestDocker(OnTheTestImage):
    provider = "docker"


@pytest.mark.engine("podman")
class TestPodman(OnTheTestImage):
    provider = "podman"


@pytest.mark.engine("gvisor")
class TestGvisor(OnTheTestImage):
    provider = "gvisor"

    @pytest.mark.parametrize(("processes", "each"), [(1, 1536), (30, 40)])
    def test_rule_7_out_of_memory_says_so(self, create, guard, processes, each):
        """Programs start slowly here, so these wait for each other. The guest ends them all at once."""
        box = create(memory="512MiB", approximate_limits=True)
        result = box.run(
            f"{guard} for _ in $(seq {processes}); do {hog(each, 120)} & done; wait", timeout=120
        )
        assert result.reason == "memory"
        assert "512 MiB" in result.explanation
        assert box.run("echo alive").check().stdout == "alive\n"

    def test_a_terminal_has_a_size_and_a_ctrl_c(self, box):
        """This gVisor can't open /dev/tty, so the size is asked of stdin."""
        script = "import os, time; input(); print(*os.get_terminal_size(0))\nwhile True: time.sleep(0.05)"
        process = box.spawn(["python", "-c", script], pty=True, timeout=60)
        process.resize(30, 100)
        process.write("\n")
        seen = ""
        assert any("100 30" in (seen := seen + chunk.text) for chunk in process)
        process.write("\x03")
        assert process.wait().exit_code == 130
