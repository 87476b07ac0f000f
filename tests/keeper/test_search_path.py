"""`$PATH` in `env`."""

import pytest

from sandlot import Sandbox


def path_of(box, **more):
    return box.run('echo "$PATH"', **more).check().stdout.strip()


@pytest.mark.parametrize("provider", ["bubblewrap", "subprocess", "simulated"])
def test_it_is_the_boxs_own(sandlot_create, provider):
    plain = sandlot_create(provider)
    box = sandlot_create(provider, env={"PATH": "/x:$PATH", "OTHER": "$PATH"})
    own = path_of(plain).replace(plain.id, box.id)
    assert path_of(box) == f"/x:{own}"
    assert path_of(box, env={"PATH": "${PATH}:/y:$PATHS:$HOME"}) == f"/x:{own}:/y:$PATHS:$HOME"
    assert path_of(box, env={"PATH": "/only"}) == "/only"
    assert path_of(plain, env={"PATH": "/y:$PATH"}) == f"/y:{path_of(plain)}"
    assert box.run(["ls"]).ok and box.run('echo "$OTHER"').stdout == "$PATH\n"


def test_a_command_extends_a_path_that_was_given_in_full(sandlot_create):
    assert path_of(sandlot_create(env={"PATH": "/usr/bin"}), env={"PATH": "/y:$PATH"}) == "/y:/usr/bin"


def test_it_holds_in_the_setup_a_fork_and_a_restarted_box(kept_state, box):
    expected = f"/x:{path_of(box)}"
    kept = Sandbox.create(env={"PATH": "/x:$PATH"}, setup='echo "$PATH" > seen', keep=True)
    with kept.fork(1) as (fork,):
        assert path_of(fork) == fork.files.read_text("seen").strip() == expected
    kept.stop()
    assert path_of(Sandbox.attach(kept.id)) == expected
