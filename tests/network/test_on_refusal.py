"""`on_refusal` and `sandlot allow --ask` on real boxes, against servers on loopback."""

import asyncio
import contextlib
import itertools
import socket
import threading
import types

import pytest

from sandlot import AsyncSandbox, Conflict, InvalidArgument, Sandbox, Secret
from sandlot.network import additions
from sandlot.network.access import make_access
from sandlot.network.hosts import Target
from sandlot.network.policy import BoxSecret, Policy
from sandlot.network.proxy import questions
from sandlot.state import box_records
from sandlot_testing.conformance._base import eventually
from support.command_line import SANDLOT, Terminal
from support.kept import elsewhere
from support.tcp import CONVERSATION, Greeter, talk

VALUE = "real-s3cr3t-0123456789"


class Owner:
    """A callback that notes what it is asked."""

    def __init__(self, decide=lambda refusal: True):
        self.asked, self.decide = [], decide

    def __call__(self, refusal):
        self.asked.append(refusal)
        return self.decide(refusal)

    @property
    def places(self):
        return [str(refusal) for refusal in self.asked]


def curl(server, name="host.docker.internal"):
    return f"curl -fsS http://{name}:{server.port}/"


@pytest.fixture
def looked_up(serve, monkeypatch):
    """The names that the host has looked up."""
    names, look_up = [], socket.getaddrinfo
    monkeypatch.setattr(
        socket, "getaddrinfo", lambda host, *a, **k: names.append(host) or look_up(host, *a, **k)
    )
    return names


class TestAYes:
    def test_lets_the_same_request_through_and_lasts(self, box, serve):
        server, owner = serve(), Owner()
        with box.on_refusal(owner):
            result = box.run(curl(server))
        assert (result.ok, result.refusals) == (True, ())
        (refusal,) = owner.asked
        assert (refusal.host, refusal.port, refusal.method, refusal.private) == (
            "localhost",
            server.port,
            "GET",
            True,
        )
        assert box.run(curl(server)).ok and box.info.added == (f"localhost:{server.port}",)
        assert box.audit().of("allow")[0].detail["by"] == "callback"

    def test_covers_https_in_a_box_that_had_no_network(self, box, serve):
        server, owner = serve(name="web.test"), Owner()
        box.on_refusal(owner)
        box.run(f"curl -fsS https://web.test:{server.port}/").check()
        assert owner.places == [f"web.test:{server.port}", f"web.test at 127.0.0.1:{server.port}"]

    @pytest.mark.needs("node")
    def test_serves_a_program_that_has_read_its_certificates_already(self, box, serve):
        server = serve(name="web.test")
        box.on_refusal(Owner())
        fetch = f'fetch("https://web.test:{server.port}/").then(reply => console.log(reply.status))'
        assert box.run(["node", "-e", fetch]).stdout == "200\n"

    def test_covers_a_look_up_and_a_direct_connection(self, box, looked_up):
        seen = []
        with Greeter() as greeter, box.on_refusal(lambda refusal: seen.append(list(looked_up)) or True):
            assert talk(box, "db.test", greeter.port).stdout == CONVERSATION
            assert talk(box, "host.docker.internal", greeter.port).stdout == CONVERSATION
        assert seen[0] == [] and len(seen) == 3

    def test_for_a_name_opens_no_private_address(self, box, serve):
        server, owner = serve(), Owner(lambda refusal: refusal.host.endswith(".test"))
        box.on_refusal(owner)
        assert "private address" in box.run(curl(server, "web.test")).refusals[0]
        assert (owner.asked[1].host, owner.asked[1].name, server.connections) == ("127.0.0.1", "web.test", 0)

    def test_for_an_address_holds_for_that_name_port_and_address(self, box, serve, monkeypatch):
        server, other = serve(), serve()
        with box.on_refusal(Owner()):
            box.run(curl(server, "web.test")).check()
        with box.fork(1) as (fork,):
            fork.run(curl(server, "web.test")).check()
        assert not any(
            box.run(each).ok for each in (curl(other, "web.test"), curl(server, "b.test"), curl(server))
        )
        moved = [(socket.AF_INET, socket.SOCK_STREAM, 0, "", ("127.0.0.2", server.port))]
        monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: moved)
        assert "private address" in box.run(curl(server, "web.test")).refusals[0]

    def test_for_a_host_called_public_does_not_pass_for_that_word(self, box, serve):
        box.on_refusal(Owner())
        box.run("curl http://public/")
        assert box.info.network == ("public:80",)

    def test_that_cannot_be_stored_is_a_no(self, box, serve, monkeypatch, caplog):
        monkeypatch.setattr(additions, "MAX_ADDED", 0)
        server, owner = serve(), Owner()
        box.on_refusal(owner)
        assert not box.run(f"{curl(server)} || {curl(server)}").ok and len(owner.asked) == 1
        assert eventually(lambda: "localhost could not be allowed" in caplog.text)

    def test_is_asked_for_once_by_concurrent_requests(self, box, serve):
        server = serve()
        # The last client has started, and has most likely been held too.
        owner = Owner(lambda refusal: eventually(lambda: box.files.exists("started")))
        box.on_refusal(owner)
        box.run(f"for n in $(seq 8); do {curl(server)} & done; touch started; wait")
        assert (len(server.seen), len(owner.asked)) == (8, 1)

    def test_is_not_asked_for_again_by_a_look_up_that_was_under_way(self, box, serve, monkeypatch):
        server, look_up, calls = serve(), socket.getaddrinfo, itertools.count()

        def first_is_slow(*arguments, **more):
            assert next(calls) or eventually(lambda: server.seen)
            return look_up(*arguments, **more)

        monkeypatch.setattr(socket, "getaddrinfo", first_is_slow)
        box.on_refusal(owner := Owner())
        box.run(f"{curl(server, 'web.test')} & {curl(server, 'web.test')}; wait")
        assert (len(server.seen), len(owner.asked)) == (2, 2)

    def test_may_be_an_allow_from_anywhere(self, box, serve):
        server, release = serve(), threading.Event()
        box.on_refusal(lambda refusal: box.allow(server.host) or (release.wait(60) and None))
        assert box.run(curl(server), timeout=30).ok
        release.set()


class TestANo:
    def test_is_remembered_and_leaks_no_name(self, box, serve, looked_up):
        server, owner = serve(), Owner(lambda refusal: False)
        box.on_refusal(owner)
        for _ in range(2):
            assert "sandlot allow" in box.run(curl(server, "web.test")).refusals[0]
            assert talk(box, "web.test", server.port).stdout == "ConnectionRefusedError"
        assert (len(owner.asked), looked_up, server.connections) == (1, [], 0)
        box.allow("web.test")
        assert box.run(curl(server, "web.test")).ok

    @pytest.mark.parametrize("decide", [lambda _: 1 / 0, lambda _: "n", lambda _: None])
    def test_is_anything_but_true(self, box, serve, decide):
        server = serve()
        box.on_refusal(decide)
        assert not box.run(curl(server)).ok and not server.connections

    def test_is_a_late_yes(self, box, serve):
        server, other, release = serve(), serve(), threading.Event()
        owner = Owner(lambda refusal: release.wait(60) and refusal.port == server.port)
        box.on_refusal(owner, timeout=1)
        assert box.run(curl(server)).refusals
        release.set()
        # Once it has been asked again, its first answer has been given.
        assert not box.run(curl(other)).ok and eventually(lambda: len(owner.asked) == 2)
        assert box.info.network == "none"

    def test_is_closing_the_watch(self, box, serve):
        server = serve()
        watch = box.on_refusal(lambda refusal: watch.close() or True)
        assert not box.run(curl(server), timeout=30).ok and box.info.network == "none"
        assert talk(box, "web.test", 80).stdout == "gaierror"

    def test_is_the_owners_death(self, box, serve):
        server = serve()
        program = """
            import os
            Sandbox.attach(args[0]).on_refusal(lambda refusal: os._exit(0), timeout=600)
            print("ready", flush=True)
            input()
        """
        with elsewhere(program, box.id, wait=False) as owner:
            assert owner.stdout.readline() == "ready\n"
            assert box.run(curl(server), timeout=30).refusals
        with box.on_refusal(Owner()):
            assert box.run(curl(server)).ok

    def test_ends_a_flood(self, box, monkeypatch, caplog):
        monkeypatch.setattr(questions, "MAX_REFUSED", 5)
        owner = Owner(lambda refusal: False)
        box.on_refusal(owner)
        box.run("curl -s 'http://host[1-30].test/'")
        assert len(owner.asked) == 5 and caplog.text.count("is asked no more") == 1

    def test_meets_those_that_find_the_queue_full(self, box, monkeypatch):
        monkeypatch.setattr(questions, "MAX_WAITING", 2)
        owner = Owner(lambda refusal: eventually(lambda: len(box.files.list("done")) >= 4) and False)
        box.on_refusal(owner)
        box.run("mkdir done; for n in $(seq 6); do (curl -s http://h$n.test/; touch done/$n) & done; wait")
        assert len(owner.asked) == 2


class TestWhatIsNeverAsked:
    def test_deny_a_secrets_rules_and_the_boxs_own_ports(self, sandlot_create, serve):
        server, owner = serve(), Owner()
        key = Secret("KEY", VALUE, [f"http://api.test:{server.port}"], paths=["/v1/*"], methods=["GET"])
        box = sandlot_create(secrets=[key], deny=["bad.test"])
        box.on_refusal(owner)
        for command in (
            *(curl(server, "bad.test"), "getent hosts bad.test", curl(server, "api.test") + "admin"),
            *(curl(server, "api.test") + "v1/a -d x", curl(server, "localhost") + " --noproxy ''"),
        ):
            assert not box.run(command).ok
        assert (owner.asked, server.seen) == ([], [])

    @pytest.mark.parametrize(
        "target",
        [
            *(("169.254.169.254", 80), ("fd00:ec2::254", 80), ("100.100.100.200", 80), ("fe80::1", 80)),
            *(("64:ff9b::a9fe:a9fe", 80), ("224.0.0.1", 80), ("0.0.0.0", 80), ("10.1.2.3", 80)),
            # A yes would open port 443 too, where the secret has its limits.
            ("api.test", 80),
        ],
    )
    def test_as_a_function_of_the_policy(self, target):
        key = BoxSecret(Secret("KEY", VALUE, ["api.test:443"], exclusive=True))
        policy = Policy([], [key], make_access(None, (), ["10.1.0.0/16"]).deny)
        asking = questions.Questions(types.SimpleNamespace(policy=policy, hostname=None), 1, None)
        assert not asking.may_ask(Target(*target)) and asking.may_ask(Target("10.2.0.1", 80))

    async def test_a_name_that_leads_to_a_metadata_service(self, monkeypatch):
        found = [(socket.AF_INET, socket.SOCK_STREAM, 0, "", ("169.254.169.254", 80))]
        monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: found)
        proxy = types.SimpleNamespace(policy=Policy(make_access("*.test", ()).rules), hostname=None)
        # Nobody answers, so a question would hold this up. It only looks the name up, and never connects.
        await asyncio.wait_for(questions.Questions(proxy, 600, None).ask(Target("a.test", 80), "GET"), 30)


class TestTheCallback:
    def test_gets_only_checked_text(self, box):
        owner = Owner(lambda refusal: False)
        box.on_refusal(owner)
        requests = r"'G`T|$X http://Odd.TEST./' 'GET http://b\033[2J.test/' 'CONNECT xn--bcher-kva.test:443'"
        send = r'printf "$r HTTP/1.1\r\nHost: odd.test\r\n\r\n" >&3; head -1 <&3'
        box.run(f"for r in {requests}; do exec 3<>/dev/tcp/127.0.0.1/${{HTTP_PROXY##*:}}; {send}; done")
        asked = [(each.host, each.method) for each in owner.asked]
        assert asked == [("odd.test", None), ("xn--bcher-kva.test", "CONNECT")]

    def test_of_a_sync_box_has_its_own_thread_and_may_be_async(self, box, serve):
        server, threads = serve(), []

        async def decide(refusal):
            await asyncio.sleep(0)
            threads.append(threading.current_thread())
            return (await box.aio.run("true")).ok

        box.on_refusal(decide)
        assert box.run(curl(server)).ok and threads[0].name == "sandlot-refusals"
        box.close()
        assert eventually(lambda: not threads[0].is_alive())

    async def test_of_an_async_box_runs_in_its_loop_and_is_cancelled_when_late(self, serve):
        slow, quick, loops, cancelled = serve(), serve(), [], asyncio.Event()

        async def decide(refusal):
            loops.append(asyncio.get_running_loop())
            if refusal.port == slow.port:
                with contextlib.ExitStack() as at_end:
                    at_end.callback(cancelled.set)
                    await asyncio.sleep(600)
            return True

        async with await AsyncSandbox.create() as box:
            async with await box.on_refusal(decide, timeout=0.3):
                assert not (await box.run(curl(slow))).ok
                await asyncio.wait_for(cancelled.wait(), 30)
            async with await box.on_refusal(decide):
                assert (await box.run(curl(quick))).ok
        assert set(loops) == {asyncio.get_running_loop()}

    def test_bad_arguments_and_a_second_callback(self, box):
        for callback, timeout in ((None, 1), (print, 0), (print, None), (print, 1e6)):
            with pytest.raises(InvalidArgument):
                box.on_refusal(callback, timeout=timeout)
        with box.on_refusal(print), pytest.raises(Conflict, match="already"):
            box.on_refusal(print)


@pytest.mark.usefixtures("kept_state")
class TestAKeptBox:
    def test_a_yes_is_stored(self, serve):
        server = serve()
        with Sandbox.create(keep=True) as box:
            box.on_refusal(Owner())
            box.run(curl(server)).check()
            box.stop()
        with Sandbox.attach(box.id) as box:
            box.run(curl(server)).check()

    def test_the_box_cannot_answer_through_the_keepers_socket(self, kept_state, serve):
        server = serve()
        program = """if True:
            import json, socket, struct, sys
            client = socket.socket(socket.AF_UNIX)
            try:
                client.connect(sys.argv[1])
                head = json.dumps([[1, "hello", 2, sys.argv[2]], []]).encode()
                client.sendall(struct.pack("!QQ", len(head), 0) + head)
                print("answered" if client.recv(100) else "refused")
            except (ConnectionError, PermissionError):
                print("refused")
        """
        with Sandbox.create(keep=True, mounts={"/state": kept_state}) as box:
            path = f"/state/keepers/{box_records.look_up(box.id)['keeper']}/socket"
            replies = []
            box.on_refusal(lambda _: replies.append(box.run(["python3", "-c", program, path, box.id]).stdout))
            assert not box.run(curl(server)).ok
        assert replies == ["refused\n"]


@pytest.mark.slow
class TestInATerminal:
    def test_yes_no_and_the_end_of_the_box(self, box, serve):
        one, two = serve(), serve()
        with Terminal(SANDLOT, "allow", box.id, "--ask") as terminal:
            terminal.expect("Waiting")
            for server, answer in ((one, "y\n"), (two, "\n")):
                request = box.spawn(curl(server))
                terminal.expect(f"Allow localhost:{server.port}, which is on this machine? ")
                terminal.expect("[y/N]")
                terminal.type(answer)
                assert request.wait(30).ok == (server is one)
            box.close()
            assert terminal.wait() == 0 and b"has ended" in terminal.screen

    def test_a_yes_for_a_question_that_has_expired_answers_no_other(self, box, serve):
        one, two = serve(), serve()
        with Terminal(SANDLOT, "allow", box.id, "--ask", "--timeout", "2s") as terminal:
            terminal.expect("Waiting")
            assert not box.run(curl(one)).ok
            terminal.expect("No answer in time")
            terminal.type("y\n")
            assert not box.run(f"echo y; printf 'y\\n' >/dev/tty; {curl(two)}").ok
            terminal.expect(f"localhost:{two.port}")
            terminal.type("\x03")
            assert terminal.wait() == 130
        assert box.info.network == "none"
