"""Reading and checking Compose files."""

import os

import pytest

from sandlot import Compose, InvalidArgument, TooLarge, Unsupported


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside/Dockerfile").write_text("FROM scratch")
    (tmp_path / "outside/vars").write_text("KEY=private")
    (tmp_path / "project").mkdir()
    (tmp_path / "project/Dockerfile").write_text("FROM scratch")
    (tmp_path / "project/link").symlink_to("../outside")
    return tmp_path / "project"


@pytest.fixture
def load(folder):
    def load(text, *overrides, **arguments):
        (folder / "compose.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return Compose(folder / "compose.yaml", *overrides, **arguments)

    return load


@pytest.mark.parametrize(
    ("text", "expanded"),
    [
        ("$A ${A}x $$A $ 5$ {} $NONE.", "a ax $A $ 5$ {} ."),
        ("${EMPTY:-d}|${EMPTY-d}|${NONE-d}|${A:-d}", "d||d|a"),
        ("${A:+x}|${EMPTY:+x}|${EMPTY+x}|${NONE+x}", "x||x|"),
        ("${NONE:-${EMPTY:-${A}}}} ${A:-${NONE:?unused}} ${EMPTY?}", "a} a "),
        ("$COMPOSE_PROJECT_NAME", "project"),
        ("$DOLLAR $HOST_ONLY", "$A "),
    ],
)
def test_interpolation(folder, monkeypatch, text, expanded):
    monkeypatch.setenv("HOST_ONLY", "private")
    given = {"services": {"a": {"environment": {"X": text, "HOST_ONLY": None, "A": None}}}}
    compose = Compose(given, folder=folder, variables={"A": "a", "EMPTY": "", "DOLLAR": "$A"})
    assert compose.services["a"]["environment"] == {"X": expanded, "A": "a"}


def test_variables_that_are_not_set(load, folder):
    (folder / "vars").write_text("X=$IN_FILE")
    limits = "deploy: {resources: {limits: {cpus: '${CPUS}', memory: $MEMORY}}}"
    uses = "environment: [BARE, 'A=${GIVEN:-$UNUSED} ${OPTIONAL:-x} $$ESCAPED']"
    compose = load(f"services: {{a: {{{limits}, {uses}, env_file: vars}}}}", variables={"GIVEN": "1"})
    assert compose.unset_variables == {"CPUS", "MEMORY", "BARE", "IN_FILE"}


def test_files_of_variables(load, folder, monkeypatch):
    monkeypatch.setenv("HOST_ONLY", "private")
    (folder / ".env").write_text("A=dot\nB=dot\n")
    (folder / "vars").write_bytes(b"\xef\xbb\xbfC=<${HOST_ONLY}>\r\nHOST_ONLY\r\nD='$B'\nE=$B$C\nF=file\n")
    text = "services: {a: {env_file: [vars, {path: gone, required: false}], environment: [F=$A $B]}}"
    with load(text, variables={"B": "given"}).up() as boxes:
        assert boxes["a"].run('echo "$C|$D|$E|$F|$HOST_ONLY"').stdout == "<>|$B|given<>|dot given|\n"


def test_scalars_stay_as_they_were_written(load):
    text = "x-e: &e {A: 1.10, B: no}\n"
    text += "services: {a: {restart: no, environment: {<<: *e, C: 22:22, D: 007, E: true}}}"
    for data in (text.encode(), text.encode("utf-16"), text.replace("\n", "\r\n").encode("utf-8-sig")):
        assert [*load(data).services["a"]["environment"].values()] == ["1.10", "no", "22:22", "007", "true"]


def test_later_files_override(load, folder):
    text = (
        "services: {a: {build: ., command: [x, y], environment: [A=1, B=1], volumes: [./p:/v], expose: [1]}}"
    )
    more = {"build": {"target": "t"}, "command": ["z"], "environment": {"B": 2}, "volumes": ["./q:/v:ro"]}
    compose = load(
        text, {"services": {"a": more | {"expose": [2]}, "b": {"profiles": ["debug"], "privileged": True}}}
    )
    assert compose.services == {
        "a": {
            "build": {"context": str(folder), "target": "t"},
            "command": ["z"],
            "environment": {"A": "1", "B": "2"},
            "volumes": [{"type": "bind", "source": str(folder / "q"), "target": "/v", "read_only": True}],
            "expose": ["1", "2"],
        }
    }


def test_an_included_file_has_its_own_folder(load, folder):
    (folder.parent / "outside/more.yaml").write_text("services: {db: {build: {target: t}}}")
    text = "include: [{path: ../outside/more.yaml}]\nservices: {a: {depends_on: [db]}}"
    assert load(text, host_paths=folder.parent).services["db"]["build"]["context"] == str(
        folder.parent / "outside"
    )
    with pytest.raises(Unsupported, match="outside the project's folder"):
        load(text)


@pytest.mark.parametrize(
    "keys",
    [
        "build: ../outside",
        "build: link",
        "build: {context: ., dockerfile: link/Dockerfile}",
        "image: /",
        "image: ./link",
        "env_file: link/vars",
        "env_file: [{path: ../outside/vars, required: false}]",
        "volumes: ['./link:/x:ro']",
        "volumes: ['~:/x']",
        "volumes: [/var/run/docker.sock:/var/run/docker.sock]",
        "volumes: [{type: bind, source: .., target: /x}]",
    ],
)
def test_no_path_leaves_the_folder(load, keys):
    with pytest.raises(Unsupported, match=r"services\.a: .* is outside the project's folder"):
        load(f"services: {{a: {{{keys}}}}}")


def test_nor_does_the_env_file(load, folder):
    (folder / ".env").symlink_to("../outside/vars")
    with pytest.raises(Unsupported, match="outside the project's folder"):
        load("services: {a: {}}")


def test_every_key_that_cannot_be_honoured_is_named(load):
    with pytest.raises(Unsupported) as caught:
        load("""
services:
  a:
    privileged: true
    read_only: false
    x-anything: 1
    devices: [/dev/kvm]
    network_mode: host
    runtime: nvidia
    extra_hosts: {a.test: 192.0.2.1}
    tmpfs: /t:noexec
    security_opt: [label=disable]
    platform: windows/amd64
    build: {context: ., ssh: [default]}
    deploy: {replicas: 2, resources: {reservations: {memory: 1g, devices: [{count: 1}]}}}
    volumes: [shared:/a, ./data:/b]
  b:
    networks: {default: {ipv4_address: 10.0.0.2}}
    volumes: ["shared:/a", "./data/part:/b:ro"]
networks: {default: {external: true}}
volumes: {shared: {driver_opts: {device: /etc}}}
""")
    lines = str(caught.value).splitlines()[1:]
    wanted = "privileged a.devices network_mode runtime platform build.ssh replicas reservations.devices "
    wanted += "ipv4_address default.external driver_opts extra_hosts noexec"
    assert all(any(word in line for line in lines) for word in wanted.split())
    assert sum("mounted twice, in a and b" in line for line in lines) == 2 and len(lines) == 15


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "services: Field required"),
        ("- a", "not laid out"),
        ("services: [a]", "not laid out"),
        ("services: {a: }", r"services\.a is not laid out"),
        ("services:\n\ta: {}", "line 2"),
        ("services: {a: {}, a: {}}", "repeated"),
        ("services: {a: !!python/name:os.system }", "python/name"),
        (b"services: {a: {user: \xe9}}", "can't be read"),
        ("services: {'a b': {}}", "name may have only"),
        ("services: {a: {image: 'oci:/etc'}}", "not a name"),
        ("services: {a: {image: root.tar}}", "not a name"),
        ("services: {a: {build: nowhere}}", "not a Dockerfile"),
        ("services: {a: {command: 'echo \"'}}", "command: .*quotation"),
        ("services: {a: {command: '${A'}}", "malformed"),
        ("services: {a: {command: '${A:-x'}}", "malformed"),
        ("services: {a: {command: '${A:?set it}'}}", "needs A in variables. set it"),
        ("services: {a: {mem_limit: lots}}", "mem_limit: .*not a size"),
        ("services: {a: {cpus: nan}}", "cpus"),
        ("services: {a: {env_file: pipe}}", "not a file"),
        ("services: {a: {depends_on: [b]}}", "not a service"),
        ("services: {a: {depends_on: [b]}, b: {depends_on: [a]}}", "cycle"),
        ("services: {a: {network_mode: 'service:b'}}", "not a service"),
        ("services: {a: {network_mode: 'service:b'}, b: {network_mode: 'service:a'}}", "cycle"),
        ('services: {a: {extra_hosts: {"a\\n1.1.1.1 b": 127.0.0.1}}}', "services.a"),
        ("services: {a: {networks: [n]}}", "not among"),
        ("services: {a: {tmpfs: relative}}", "target"),
    ],
)
def test_a_malformed_file(load, folder, text, message):
    os.mkfifo(folder / "pipe")
    with pytest.raises(InvalidArgument, match=message):
        load(text)


@pytest.mark.parametrize(
    "text",
    [
        "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)),
        "a: &a [*a]",
        "[" * 5000,
        "include: [compose.yaml]",
        "#" * (2 << 20),
        "services: {" + ", ".join(f"s{n}: {{}}" for n in range(65)) + "}",
    ],
    ids=range(6),
)
def test_a_file_that_is_too_large(load, text):
    with pytest.raises(TooLarge):
        load(text)
