"""What a build records of how to run its image."""

import pytest

from sandlot import InvalidArgument

pytestmark = pytest.mark.needs("skopeo", "umoci")
SECOND = 10**9


@pytest.mark.parametrize(
    ("dockerfile", "expected"),
    [
        ('CMD ["a", "$B"]\nENTRYPOINT ["e"]', {"Cmd": ["a", "$B"], "Entrypoint": ["e"]}),
        ('SHELL ["/bin/ash", "-ec"]\nCMD echo "a  b"', {"Cmd": ["/bin/ash", "-ec", 'echo "a  b"']}),
        (
            "ARG P=53/UDP\nEXPOSE 80 $P\nVOLUME /a\nVOLUME /b",
            {"ExposedPorts": {"80/tcp": {}, "53/udp": {}}, "Volumes": {"/a": {}, "/b": {}}},
        ),
        (
            "HEALTHCHECK --interval=1m5s --start-period=0s --retries=2 CMD a || b",
            {"Healthcheck": {"Test": ["CMD-SHELL", "a || b"], "Interval": 65 * SECOND, "Retries": 2}},
        ),
        ('HEALTHCHECK CMD ["a"]\nHEALTHCHECK NONE', {"Healthcheck": {"Test": ["NONE"]}}),
    ],
)
def test_the_config_is_as_docker_records_it(build, dockerfile, expected):
    assert build(dockerfile).aio._keeper.context.spec.built["config"] == expected


def test_an_entrypoint_drops_an_inherited_command(build):
    base = "FROM scratch AS base\nADD rootfs.tar /\n"
    box = build('CMD ["a"]\nEXPOSE 1\nFROM base\nENTRYPOINT ["e"]', base=base)
    assert box.aio._keeper.context.spec.built["config"] == {
        "Entrypoint": ["e"],
        "ExposedPorts": {"1/tcp": {}},
    }


@pytest.mark.parametrize("line", ["--retries=x CMD a", "--interval=soon CMD a", "a"])
def test_a_malformed_healthcheck_names_its_line(build, line):
    with pytest.raises(InvalidArgument, match="line 3: HEALTHCHECK"):
        build(f"HEALTHCHECK {line}")
