"""Real runtimes in a box trust its authority, and so can use a secret."""

import ssl

import pytest

from sandlot import Secret
from sandlot.guest import keystore, trust
from support.runtimes import with_programs

VALUE = "real-s3cr3t-0123456789"
CURL = 'curl -sSf -H "Authorization: $KEY" $URL'
PYTHON = """import os, urllib.request as u
u.urlopen(u.Request(os.environ["URL"], headers={"Authorization": os.environ["KEY"]}))"""
JAVA = """class Get { public static void main(String[] a) throws Exception {
    var c = new java.net.URL(System.getenv("URL")).openConnection();
    c.setRequestProperty("Authorization", System.getenv("KEY"));
    c.getInputStream().readAllBytes();
} }"""
CLEARED = "env -i PATH=$PATH HOME=$HOME URL=$URL KEY=$KEY"
CHROMIUM = "chromium --headless --no-sandbox --disable-gpu --disable-background-networking --dump-dom $URL"


@pytest.fixture
def server(serve):
    server = serve(name="api.test")
    server.url = f"https://api.test:{server.port}/"
    return server


@pytest.fixture
def create(sandlot_create, server):
    def create(*programs, **arguments):
        given = with_programs(*programs)
        given["env"]["URL"] = server.url
        box = sandlot_create(**{"secrets": [Secret("KEY", VALUE, ["api.test"])], **given, **arguments})
        for name, source in {"get.py": PYTHON, "Get.java": JAVA}.items():
            box.files.write(name, source)
        return box

    return create


def authorities(box):
    """The names of sandlot's authorities in the box's own stores."""
    found = trust.certificates(box.files.read("/etc/ssl/certs/ca-certificates.crt"))
    if box.files.exists(java := "/etc/ssl/certs/java/cacerts"):
        found += keystore.load(box.files.read(java)).values()
    return {der for der in found if b"sandlot " in der and b"of the tests" not in der}


@pytest.mark.parametrize(
    ("program", "command"),
    [
        ("curl", f"{CLEARED} {CURL}"),
        ("curl", f"{CLEARED} {CURL} --cacert /etc/ssl/certs/ISRG_Root_X1.pem --capath /etc/ssl/certs"),
        ("wget", f'{CLEARED} wget -q --header "Authorization: $KEY" $URL'),
        ("git", f'{CLEARED} git -c http.extraHeader="Authorization: $KEY" ls-remote $URL 2>/dev/null; true'),
        ("node", "node -e 'fetch(process.env.URL, {headers: {Authorization: process.env.KEY}})'"),
        pytest.param("java", f"{CLEARED} java Get.java", marks=pytest.mark.slow),
    ],
)
def test_a_runtime_can_use_a_secret_and_says_nothing_of_it(create, server, program, command):
    result = create(program).run(command, timeout=300).check()
    assert (server.header("Authorization"), result.stderr) == (VALUE, "")


@pytest.mark.slow
@pytest.mark.needs("java")
def test_java_is_not_made_to_print_a_notice(create):
    assert "Picked up" not in create().run("java -version").check().output


def test_another_user_can_too(create, server):
    create().run(f"{CURL} && {CLEARED} python get.py", user="nobody").check()
    assert [seen[2]["Authorization"] for seen in server.seen] == [VALUE] * 2


@pytest.mark.slow
@pytest.mark.parametrize("without", ["~/.pki", "/etc/chromium/policies"])
def test_chromium_trusts_it_by_its_policy_and_by_nss_alike(create, server, without):
    shown = create("chromium").run(f"rm -r {without}; {CHROMIUM}", timeout=200).stdout
    assert f'"host": "api.test:{server.port}"' in shown


@pytest.mark.slow
@pytest.mark.needs("java")
def test_a_jdk_that_cannot_be_changed_is_given_a_variable(create, server, tmp_path):
    (tmp_path / "cacerts").write_bytes(keystore.dump({}))
    create(mounts={"/etc/ssl/certs/java": tmp_path}).run("java Get.java", timeout=200).check()
    assert server.header("Authorization") == VALUE


def test_a_fork_and_a_rollback_trust_only_their_own_authority(create, sandlot_create):
    box, other = create(), create()
    own = authorities(box)
    with box.fork(1) as (fork,):
        fork.run(f"{CLEARED} {CURL}").check()
        assert len(own) == len(authorities(fork)) == 1 and authorities(fork) != own
    snapshot = other.snapshot()
    try:
        box.rollback(snapshot)
        box.run(f"{CLEARED} {CURL}").check()
        assert authorities(box) == own
        later = sandlot_create(snapshot=snapshot, network=["api.test"])
        assert authorities(later) == set()
        left = "/etc/ssl/certs /etc/chromium /usr/local/share/ca-certificates ~/.pki"
        assert later.run(f"find {left} -name 'sandlot*' -o -lname 'sandlot*' -o -name '*.db'").stdout == ""
    finally:
        snapshot.delete()


def test_a_secret_that_is_granted_later_is_trusted(create, server):
    box = create(secrets=[])
    with box.grant(secrets=[Secret("KEY", VALUE, ["api.test"])]):
        box.run(f"{CLEARED} {CURL}").check()
    assert server.header("Authorization") == VALUE


def test_no_key_enters_the_box_and_the_audit_has_only_its_own_changes(create):
    box = create()
    places = "/etc/ssl/certs /etc/chromium /usr/local/share/ca-certificates ~/.pki $(dirname $SSL_CERT_FILE)"
    assert box.run(f"grep -rl 'PRIVATE KEY' {places}").output == ""
    box.run("echo >> /etc/ssl/certs/ca-certificates.crt")
    changed = {event.detail["path"] for event in box.audit().of("file") if event.detail["op"] != "write"}
    assert {path for path in changed if "/workspace/" not in path} == {"/etc/ssl/certs/ca-certificates.crt"}


def test_a_box_with_no_network_is_left_alone(box):
    assert box.run("ls /etc/ssl/certs/sandlot.pem /etc/chromium/policies/managed/* ~/.pki").stdout == ""


def test_a_damaged_store_stops_no_other(create, server):
    box = create(secrets=[])
    box.run("cd /etc/ssl/certs; mkdir -p java; rm -f java/cacerts; mkfifo sandlot.pem; echo x > java/cacerts")
    with box.grant(secrets=[Secret("KEY", VALUE, ["api.test"])]):
        box.run(f"{CLEARED} {CURL}").check()


def test_a_link_in_a_users_home_gives_it_no_file_elsewhere(create):
    box = create(secrets=[])
    if box.info.users != "enforced":
        pytest.skip("this host gives a box one id")
    box.run("useradd -m eve && useradd -m bob && mkdir /etc/closed").check()
    box.run("ln -s /etc/closed ~/.pki", user="eve").check()
    with box.grant(secrets=[Secret("KEY", VALUE, ["api.test"])]):
        assert box.run("ls -A /etc/closed").check().stdout == ""
        assert box.run("stat -c %U:%G ~bob/.pki ~bob/.pki/nssdb/cert9.db").stdout == "bob:bob\n" * 2


def test_the_boxs_own_certificates_stay(create):
    box = create(secrets=[])
    own = ssl.DER_cert_to_PEM_cert(b"the box's own").rstrip()
    box.files.write("/etc/ssl/certs/ca-certificates.crt", own)
    for _ in range(2):
        with box.grant(secrets=[Secret("KEY", VALUE, ["api.test"])]):
            found = trust.certificates(box.files.read("/etc/ssl/certs/ca-certificates.crt"))
            assert found[0] == b"the box's own" and len(found) >= 3


def test_a_keystore_with_another_password_is_not_rewritten():
    store = keystore.dump({b"a": b"one", b"b": b"two"})
    assert keystore.load(store) == {b"a": b"one", b"b": b"two"}
    with pytest.raises(ValueError, match="another password"):
        keystore.load(store[:-20] + bytes(20))
