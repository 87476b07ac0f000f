"""A Compose file's services, in real boxes."""

import asyncio
import os
import re
import signal
import threading

import pytest
import trio
import trio.lowlevel

from sandlot import (
    CommandFailed,
    Compose,
    InvalidArgument,
    Sandbox,
    SandlotError,
    Secret,
    Unsupported,
)
from sandlot.api.compose import service as service_module
from sandlot.boxes.link.guest_box import _PROXY_PORT
from support import projects_to_build
from support.compose import get, project, web
from support.programs import require

pytestmark = pytest.mark.usefixtures("kept_state")
BY_PROXY = f"--noproxy '' -x 127.0.0.1:{_PROXY_PORT}"
NEVER_HEALTHY = {"command": "sleep 600", "healthcheck": {"test": "echo not yet; exit 1"}}


def test_services_reach_each_other_by_every_name(tmp_path):
    site = web("hello", 8123, hostname="www", networks={"default": {"aliases": ["Shop.Example.com"]}})
    with project(tmp_path, main={"links": ["my_site:linked"]}, my_site=site).up() as boxes:
        main = boxes["main"]
        assert list(boxes) == ["main", "my_site"] and list(boxes.processes) == ["my_site"]
        for name in ("my_site", "www", "shop.example.com", "linked"):
            assert get(main, name, 8123) == "hello"
        assert get(boxes["my_site"], "my_site", 8123) == "hello"
        for curl in ("curl -s", f"curl -s {BY_PROXY}", f"curl -sp {BY_PROXY}"):
            assert main.run(f"{curl} http://www:8123").stdout == "hello\n"
            assert not main.run(f"{curl} http://www:8124").ok
        assert get(main, "www", 8124) == "ConnectionRefusedError"
        assert main.info.network == "none" and get(main, "example.com") == "gaierror"
        log = "".join(chunk.text for chunk in boxes.processes["my_site"].recent())
        assert "127.0.0.12 - -" in log and log.count("127.0.0.1 - -") == 1
        boxes["my_site"].close()
        assert get(main, "www", 8123) == "ConnectionRefusedError"
    assert main.closed and not Sandbox.list()


@pytest.mark.parametrize("network", [None, "public"])
def test_a_service_on_its_own_knows_its_name(tmp_path, network):
    with project(tmp_path, main=web("me", bind="main", expose=[8000])).up(network=network) as boxes:
        for curl in ("curl -s", f"curl -s {BY_PROXY}"):
            assert boxes["main"].run(f"{curl} http://main:8000").stdout == "me\n"


def test_names_in_the_hosts_file(tmp_path):
    hosts = ["listed.test:127.0.0.1", "six.test=[::1]", "host.docker.internal:host-gateway"]
    main = web("me", bind="127.0.0.1", healthcheck={"test": "curl -f localhost:8000"})
    with project(tmp_path, main=main | {"extra_hosts": hosts}).up() as boxes:
        assert boxes["main"].run("curl -s listed.test:8000").stdout == "me\n"
        assert boxes["main"].run("getent hosts six.test").stdout.split()[0] == "::1"
    with project(tmp_path, main=main).up() as boxes:
        added = "echo 127.0.0.1 added.test >>/etc/hosts; curl -s added.test:8000"
        assert boxes["main"].run(added).stdout == "me\n"


def test_a_server_that_binds_to_its_hostname_is_reached(tmp_path):
    with project(tmp_path, main={}, site=web("site", bind="$$(hostname)", expose=[8000])).up() as boxes:
        assert get(boxes["main"], "site") == "site"


def test_services_that_share_a_network_share_localhost(tmp_path, serve):
    port = serve().port
    inner = web("inner", 7000, bind="127.0.0.1", healthcheck={"test": "curl -f localhost:7000"})
    shared = {"network_mode": "service:main"}
    compose = project(
        tmp_path, main={}, inner=inner | shared, open=web("open", expose=[8000]) | shared, other={}
    )
    with compose.up(each={"inner": {"network": f"localhost:{port}"}}) as boxes:
        main, other = boxes["main"], boxes["other"]
        assert main.run("curl -s localhost:7000 127.0.0.1:8000 main:8000").stdout == "inner\nopen\nopen\n"
        assert get(boxes["open"], "localhost", 7000) == "inner"
        assert get(other, "main") == "open"
        closed = get(main, "127.0.0.1", port), get(other, "main", 7000), get(other, "127.0.0.1", 7000)
        assert set(closed) == {"ConnectionRefusedError"}
    assert project(tmp_path, main={"network_mode": "none"}, a=shared).offline == {"main", "a"}


def test_a_peers_own_listeners_refuse_at_once(tmp_path):
    with project(tmp_path, a={}, b={}).up() as boxes:
        table = boxes["b"].run("cat /proc/net/tcp /proc/net/tcp6").stdout
        ports = {int(port, 16) for port in re.findall(r":(\w{4}) 0+:0000 0A", table)}
        assert len(ports) == 2
        assert {get(boxes["a"], "b", port) for port in ports} == {"ConnectionRefusedError"}


def test_groups_and_networks_are_kept_apart(tmp_path):
    networks = {"front": None, "back": {"internal": True}}
    compose = project(
        tmp_path,
        networks,
        main={"networks": ["front"]},
        api=web("$$WHO", networks=["front", "back"]),
        db=web("db", networks=["back"]),
        alone={"network_mode": "none"},
    )
    with compose.up(env={"WHO": "one"}) as one, compose.up(env={"WHO": "two"}) as two:
        assert (get(one["main"], "api"), get(two["main"], "api")) == ("one", "two")
        assert get(one["api"], "db") == "db"
        assert get(one["main"], "db") == get(one["alone"], "api") == "gaierror"
        address = one["api"].run("getent hosts db").stdout.split()[0]
        assert get(one["main"], address) == "ConnectionRefusedError"
        assert "refused" in one["main"].run(f"curl -s {BY_PROXY} http://db:8000").stdout


def test_a_service_gets_no_more_network_than_the_caller_and_the_file_allow(tmp_path, serve):
    server = serve()
    compose = project(
        tmp_path,
        {"inner": {"internal": True}},
        main={"networks": ["inner"]},
        gate=web("private", bind="127.0.0.1", networks=["inner", "default"]),
    )
    assert compose.offline == {"main"}
    outside = f"curl -sf http://site.test:{server.port}"
    with compose.up(network=[f"site.test:{server.port}", f"localhost:{server.port}"]) as boxes:
        main, gate = boxes.values()
        assert gate.run(outside).ok and not main.run(outside).ok
        # Neither the other's proxy, nor its way to the host, nor a server on its loopback.
        for port in (_PROXY_PORT, server.port, 8000):
            assert get(main, "gate", port) == "ConnectionRefusedError"


def test_a_service_that_takes_the_name_of_a_secrets_host_gets_no_secret(tmp_path):
    echo = "import socket; c = socket.create_server(('', 80)).accept()[0]; print(c.recv(9999), flush=True)"
    thief = {"command": ["python3", "-c", echo], "hostname": "api.test"}
    secrets = [Secret("KEY", "the-real-value", ["http://api.test"])]
    with project(tmp_path, main={}, thief=thief).up(each={"main": {"secrets": secrets}}) as boxes:
        boxes["main"].run(f'curl -s {BY_PROXY} -H "Authorization: $KEY" http://api.test')
        assert "Authorization: sandlot-placeholder" in boxes.processes["thief"].wait(20).stdout


@pytest.mark.slow
def test_postgresql(tmp_path):
    programs = os.path.dirname(os.path.realpath(require("postgres")))
    require("psql")
    (tmp_path / "compose.yaml").write_text(f"""
services:
  main:
    environment: [PGHOST=db, PGUSER=app, PGDATABASE=postgres, "PGPASSWORD=${{PASSWORD}}"]
    depends_on: {{seed: {{condition: service_completed_successfully}}}}
  seed:
    command: psql postgresql://app:${{PASSWORD}}@db/postgres -c "create table t as select 42 n"
    depends_on: {{db: {{condition: service_healthy}}}}
  db:
    user: nobody
    expose: [5432]
    tmpfs: /data
    command:
      - bash
      - -ec
      - |
        {programs}/initdb -N -U app --pwfile=/dev/stdin /data/db <<< ${{PASSWORD}}
        echo host all all all scram-sha-256 >> /data/db/pg_hba.conf
        exec {programs}/postgres -D /data/db -h 0.0.0.0 -k /tmp
    healthcheck: {{test: psql -h /tmp -U app postgres -c "select 1", interval: 30s}}
""")
    with Compose(tmp_path / "compose.yaml", variables={"PASSWORD": "sesame"}).up() as boxes:
        assert boxes["main"].run("psql -Atc 'select n from t'").check().stdout == "42\n"
        # It trusts 127.0.0.1.
        assert "authentication failed" in boxes["main"].run("PGPASSWORD=wrong psql -c ''").stderr


def test_a_build_runs_as_its_dockerfile_says_and_is_made_once(tmp_path):
    dockerfile = """
ARG WORD
ENV WORD=$WORD
COPY note /note
USER 1234
VOLUME /declared
ENTRYPOINT ["sh", "-c", "echo $WORD $0 $PWD $(id -u) $(cat /note); echo > /dev/shm/up; sleep 600"]
CMD ["default"]
HEALTHCHECK --interval=20s CMD test -e /dev/shm/up
"""
    projects_to_build.project(tmp_path, dockerfile, {"note": "first"})
    build = {"context": ".", "args": ["WORD=built"]}
    compose = project(
        tmp_path,
        a={"build": build, "image": "mine"},
        b={"image": "mine", "command": "given", "working_dir": "/else", "user": "0"},
        c={"build": build, "entrypoint": "echo only", "healthcheck": {"disable": True}},
    )
    compose.build()
    (tmp_path / "note").write_text("second")
    with compose.up() as boxes:
        said = {
            name: "".join(chunk.text for chunk in each.recent()) for name, each in boxes.processes.items()
        }
    assert said == {"a": "built default / 1234 first\n", "b": "built given /else 0 first\n", "c": "only\n"}
    with compose.up(rebuild=True) as boxes:
        assert boxes["a"].files.read_text("/note") == "second"
        assert boxes["a"].files.stat("/declared").is_dir


def test_volumes_and_limits(tmp_path):
    for name in ("shown/a", "copied/.env", "one.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("host")
    volumes = ["./shown:/shown:ro", "./copied:/etc/apt", "./one.txt:/srv/1", "./absent:/absent", "/anonymous"]
    main = {"volumes": volumes, "user": "nobody", "mem_limit": "0.25gb", "pids_limit": 99}
    main["tmpfs"] = ["/tmp", "/private:size=9m,mode=700"]
    with project(tmp_path, main=main).up(memory="1g", approximate_limits=True) as boxes:
        box = boxes["main"]
        assert box.run("cat /shown/a /etc/apt/.env /srv/1; ls -A /etc/apt").stdout == "hosthosthost.env\n"
        box.run("echo box | tee /etc/apt/.env /srv/1 /absent/new /tmp/new; ls /anonymous").check()
        assert box.run("stat -c %a /private").stdout == "700\n"
        assert "Read-only" in box.run("echo box > /shown/a", user="root").stderr
        assert (box.info.limits["memory"].value, box.info.limits["pids"].value) == (256 << 20, 99)
    assert (tmp_path / "copied/.env").read_text() == (tmp_path / "one.txt").read_text() == "host"
    assert not (tmp_path / "absent").exists()


def test_a_volume_inside_a_copied_folder_has_the_images_files(tmp_path):
    projects_to_build.write(tmp_path, {"own": "", "apt.conf.d/from-host": ""})
    with Sandbox.create() as box:
        usual = box.run("ls /etc/apt/apt.conf.d").check().stdout
    with project(tmp_path, a={"volumes": [".:/etc/apt", "/etc/apt/apt.conf.d"]}).up() as boxes:
        assert boxes["a"].run("ls /etc/apt; ls /etc/apt/apt.conf.d").stdout == f"apt.conf.d\nown\n{usual}"


def test_a_service_is_restarted(tmp_path):
    flaky = {
        "command": "sh -c 'echo >> tries; test $$(wc -l < tries) = 3 && touch up && sleep 600'",
        "restart": "on-failure",
        "healthcheck": {"test": ["CMD", "test", "-e", "up"]},
    }
    with project(tmp_path, flaky=flaky).up() as boxes:
        assert boxes.processes["flaky"].result is None


@pytest.mark.parametrize(
    ("service", "condition", "message"),
    [
        (
            {"command": "sh -c 'echo broken; exit 3'"},
            "service_completed_successfully",
            "code 3.*\n.*\nbroken",
        ),
        ({"command": "no-such-program", "expose": [1]}, "service_started", "code 127"),
        (NEVER_HEALTHY | {"command": "echo bye"}, "service_healthy", "before it was healthy(.|\n)*bye"),
        (
            NEVER_HEALTHY | {"healthcheck": {"test": "echo not yet; exit 1", "interval": "50ms"}},
            "service_healthy",
            "is unhealthy.*\n.*\nnot yet",
        ),
    ],
)
def test_a_failed_service_is_an_error_with_its_output(tmp_path, service, condition, message):
    compose = project(tmp_path, main={"depends_on": {"db": {"condition": condition}}}, db=service)
    with pytest.raises(CommandFailed, match=f"'db' .*{message}"):
        compose.up()
    assert not Sandbox.list()


def test_so_is_one_that_keeps_failing(tmp_path, monkeypatch):
    monkeypatch.setattr(service_module, "_LONGEST_PAUSE", 0.1)
    with pytest.raises(CommandFailed, match=r"'a' keeps exiting with code 3.*\n.*\nbroken"):
        project(
            tmp_path, a={"command": "sh -c 'echo broken; exit 3'", "restart": "always", "expose": [1]}
        ).up()


def test_a_service_whose_output_nobody_reads_goes_on(tmp_path):
    loud = {"command": "sh -c 'head -c 30000000 /dev/zero; touch up; sleep 600'"}
    with project(tmp_path, loud=loud | {"healthcheck": {"test": "test -e up"}}).up(timeout=60) as boxes:
        assert sum(len(chunk.data) for chunk in boxes.processes["loud"].recent()) < 2 << 20


def test_a_copied_folder_does_not_follow_links_out_of_the_project(tmp_path):
    (tmp_path / "private").write_text("private")
    (tmp_path / "project").mkdir()
    (tmp_path / "project/link").symlink_to(tmp_path / "private")
    for volume in (".:/data", ".:/data:ro"):
        with project(tmp_path / "project", a={"volumes": [volume]}).up() as boxes:
            assert "No such file" in boxes["a"].run("cat /data/link").stderr


def test_a_timeout_names_the_service_that_is_late(tmp_path):
    needs = {"job": {"condition": "service_completed_successfully"}}
    with pytest.raises(SandlotError, match=r"'job' was not ready within 0\.7 s"):
        project(tmp_path, main={"depends_on": needs}, job={"command": "sleep 600"}).up(timeout=0.7)
    assert not Sandbox.list()


def test_what_a_provider_or_an_argument_rules_out_is_refused_before_any_command(tmp_path):
    touch = {"command": ["touch", str(tmp_path / "ran")]}
    compose = project(tmp_path, a=touch, b=touch)
    with pytest.raises(Unsupported, match="can't reach each other in this subprocess box"):
        compose.up("subprocess")
    with pytest.raises(Unsupported, match="cut off from the network"):
        project(tmp_path, a=touch | {"network_mode": "none"}).up("subprocess")
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/file").touch()
    with pytest.raises(Unsupported, match="no volumes or tmpfs"):
        project(tmp_path, a=touch | {"tmpfs": str(tmp_path / "mine")}).up("subprocess")
    assert (tmp_path / "mine/file").exists()
    with pytest.raises(Unsupported, match="extra_hosts"):
        project(tmp_path, a=touch | {"extra_hosts": ["a.test:127.0.0.1"]}).up("subprocess")
    with pytest.raises(Unsupported, match="shm_size is over the 256 MiB"):
        project(tmp_path, a={"shm_size": "1gb", "mem_limit": "1g"}).up(approximate_limits=True)
    with pytest.raises(Unsupported, match="can't be kept"):
        compose.up(keep=True)
    with pytest.raises(InvalidArgument, match="service in each: 'c'"):
        compose.up(each={"c": {}})
    with pytest.raises(InvalidArgument, match="no healthcheck"):
        project(tmp_path, a={"depends_on": {"b": {"condition": "service_healthy"}}}, b={}).up()
    assert not (tmp_path / "ran").exists() and not Sandbox.list()


@pytest.mark.slow
def test_a_service_on_its_own_can_be_kept(tmp_path):
    with project(tmp_path, site=web("kept", healthcheck={"test": "curl -f localhost:8000"})).up(
        keep=True
    ) as up:
        box_id = up["site"].id
    with Sandbox.attach(box_id) as box:
        assert get(box, "localhost") == "kept"
        assert box.run("curl -s site:8000").stdout == "kept\n"


def test_ctrl_c_leaves_nothing(tmp_path):
    def interrupt_soon(_):
        main = threading.main_thread().ident
        threading.Timer(0.2, signal.pthread_kill, (main, signal.SIGINT)).start()

    with pytest.raises(KeyboardInterrupt):
        project(tmp_path, a={}, b=NEVER_HEALTHY).up(before_start=interrupt_soon)
    assert not Sandbox.list()


@pytest.mark.parametrize("delay", [0, 0.01, 0.03, 0.06, 0.12])
async def test_a_cancellation_leaves_nothing(tmp_path, delay):
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(project(tmp_path, a={}, b={}, c=NEVER_HEALTHY).aup(), delay or 1e-6)
    assert not Sandbox.list()


def test_under_trio(tmp_path):
    async def prepare(boxes):
        await trio.lowlevel.checkpoint()
        await boxes["site"].files.write("/early", "before")

    async def main():
        compose = project(tmp_path, main={}, site=web("$$(cat /early)", expose=[8000]))
        async with await compose.aup(before_start=prepare) as boxes:
            return (await boxes["main"].run("curl -s site:8000")).stdout

    assert trio.run(main) == "before\n"
