"""Rule 15: commands and file calls can act as any of the box's users."""

from pathlib import Path

import pytest

from sandlot import InvalidArgument, Sandbox, Unsupported

from ._base import Base, Create, Sleep, eventually, skip_if_waived, skip_without

_ADD_USER = """
grep -q '^ada:' /etc/passwd || {
  echo 'ada:x:4321:4322::/home/ada:/bin/sh' >> /etc/passwd
  printf 'ada:x:4322:\ncrew:x:4323:someone,ada\n' >> /etc/group
}
"""


def _add_user(box: Sandbox) -> None:
    if box.info.users == "none":
        skip_if_waived(box, 15)
    box.run(_ADD_USER).check()


class UserTests(Base):
    def test_rule_15_a_box_says_whether_it_has_users_and_never_ignores_one(self, box: Sandbox) -> None:
        assert (15 in box.info.waived) == (box.info.users != "enforced")
        if box.info.users != "none":
            assert box.run("id -u", user=4444).stdout == "4444\n"
            return
        with pytest.raises(Unsupported, match="user"):
            box.run("true", user=4444)
        with pytest.raises(Unsupported, match="user"):
            box.files.list(user=4444)

    def test_rule_15_a_user_is_a_name_or_a_number_with_or_without_a_group(self, box: Sandbox) -> None:
        _add_user(box)
        script = "echo $(id -u) $(id -g) $HOME $USER $LOGNAME > /dev/stdout"
        for user, gid in (("ada", 4322), (4321, 4322), ("ada:crew", 4323), ("4321:7", 7)):
            assert box.run(script, user=user).output == f"4321 {gid} /home/ada ada ada\n"
        assert box.run("echo $HOME", user="ada", env={"HOME": "/tmp"}).stdout == "/tmp\n"
        assert box.run("id -u").stdout == "0\n"

    def test_rule_15_an_unknown_user_or_group_is_an_error(self, box: Sandbox) -> None:
        _add_user(box)
        for user, message in (("nosuch", "passwd has no 'nosuch'"), ("ada:nosuch", "group has no 'nosuch'")):
            with pytest.raises(InvalidArgument, match=message):
                box.run("true", user=user)
            with pytest.raises(InvalidArgument, match=message):
                box.files.list(user=user)

    def test_rule_15_a_user_is_bound_by_permissions(self, box: Sandbox) -> None:
        _add_user(box)
        box.run("echo private > closed; chmod 0 closed").check()
        assert not box.run("cat closed", user="ada").ok
        with pytest.raises(PermissionError):
            box.files.read("closed", user="ada")
        with pytest.raises(PermissionError):
            box.files.write("closed", "changed", user="ada")
        assert box.files.read("closed", user="root") == b"private\n"

    def test_rule_15_users_are_kept_apart(self, box: Sandbox) -> None:
        skip_if_waived(box, 15)
        _add_user(box)
        box.run("echo a > roots; echo b > crews; chgrp crew crews; chmod 640 crews; chmod 600 roots").check()
        box.run("mkdir -m 777 open").check()
        assert box.run("cat roots crews", user="ada").stdout == "b\n"
        assert [match.text for match in box.files.grep("", user="ada")] == ["b"]
        with pytest.raises(PermissionError):
            box.files.remove("roots", user="ada")
        box.files.write("open/deep/new", "", user="ada")
        assert box.run("stat -c %u:%g open/deep open/deep/new").stdout == "4321:4322\n" * 2

    def test_rule_15_a_timeout_ends_all_of_another_users_command(self, box: Sandbox) -> None:
        _add_user(box)
        skip_if_waived(box, 5)
        sleep = Sleep()
        process = box.spawn(f"(setsid {sleep} &); {sleep}", user="ada")
        assert eventually(lambda: sleep.count(box) == 2)
        assert process.wait(timeout=0.1).reason == "timeout"
        assert sleep.count(box) == 0

    def test_rule_15_a_box_has_the_user_and_folder_that_were_asked_for(
        self, box: Sandbox, create: Create, tmp_path: Path
    ) -> None:
        skip_without(box, "sync")
        if box.info.users == "none":
            with pytest.raises(Unsupported, match="user"):
                create(user=4444)
            return
        own = create(user=4444, workdir="/srv/app")
        (tmp_path / "pushed").write_text("a")
        own.push(tmp_path)
        own.files.write("written", "b")
        result = own.run("id -u; pwd; touch ~/made; stat -c %u . pushed written ~/made").check()
        assert result.stdout.split() == ["4444", "/srv/app", *["4444"] * 4]
        own.diff().apply()
        assert (tmp_path / "written").read_text() == "b"
        assert own.run("id -u", user="root").stdout == "0\n"
