"""Conformance tests of push, diff and apply."""

import secrets
import sys
from pathlib import Path

import pytest

from sandlot import Conflict, Sandbox

from ._base import Base, skip_without

_FILES = {".gitignore": "lib/\n*.log\n", "main.py": "print('main')\n", "utils/text.py": "print('text')\n"}


def _read(folder: Path) -> dict[str, str]:
    return {
        path.relative_to(folder).as_posix(): path.read_text() for path in folder.rglob("*") if path.is_file()
    }


class TransferTests(Base):
    """Rule 14: the user's files are never at risk."""

    @pytest.fixture
    def project(self, box: Sandbox, tmp_path: Path) -> Path:
        """A folder that has been pushed under its own name, which no other test on this box uses."""
        skip_without(box, "sync")
        if sys.platform == "win32":
            pytest.skip("Windows has no transfers")
        project = tmp_path / f"project-{secrets.token_hex(4)}"
        for name, text in _FILES.items():
            (project / name).parent.mkdir(parents=True, exist_ok=True)
            (project / name).write_text(text)
        box.push(project, project.name)
        return project

    def test_rule_14_moved_content_arrives_and_what_is_left_is_named(
        self, box: Sandbox, project: Path
    ) -> None:
        box.run("mv utils lib && echo x > run.log", cwd=project.name).check()
        report = box.diff(project.name).apply()
        assert (report.copied, report.deleted) == (["lib/text.py"], ["utils/text.py"])
        assert report.ignored == ["run.log"]
        assert _read(project)["lib/text.py"] == _FILES["utils/text.py"]

    def test_rule_14_what_an_apply_replaces_can_be_brought_back(self, box: Sandbox, project: Path) -> None:
        box.run("rm utils/text.py && echo x > main.py && echo x > new", cwd=project.name).check()
        report = box.diff(project.name).apply()
        assert _read(project) == {".gitignore": _FILES[".gitignore"], "main.py": "x\n", "new": "x\n"}
        report.undo()
        assert _read(project) == _FILES

    def test_rule_14_an_edit_on_either_side_is_never_overwritten(self, box: Sandbox, project: Path) -> None:
        box.run("echo box > main.py", cwd=project.name).check()
        (project / "main.py").write_text("host\n")
        with pytest.raises(Conflict):
            box.diff(project.name).apply()
        with pytest.raises(Conflict):
            box.push(project, project.name)
        assert _read(project)["main.py"] == "host\n"
        assert box.files.read_text(f"{project.name}/main.py") == "box\n"

    def test_rule_14_what_cannot_be_read_is_no_deletion(self, box: Sandbox, project: Path) -> None:
        readable = box.run("chmod 0 utils && cat utils/text.py", cwd=project.name).ok
        try:
            if readable:
                assert not box.diff(project.name)
            else:
                with pytest.raises(PermissionError):
                    box.diff(project.name)
        finally:
            box.run("chmod 755 utils", cwd=project.name)

    def test_a_fork_is_merged_into_its_parent(self, box: Sandbox, project: Path) -> None:
        skip_without(box, "snapshots")
        with box.fork(1) as (fork,):
            fork.run("echo forked >> main.py; mv utils/text.py text.py", cwd=project.name).check()
            box.files.write(f"{project.name}/own.py", "")
            changes = fork.diff(project.name, since="fork")
        assert (changes.added, changes.modified) == (["text.py"], ["main.py"])
        assert (changes.deleted, changes.ignored) == (["utils/text.py"], [])
        changes.apply(to=box)
        box.diff(project.name).apply()
        assert _read(project).keys() == {".gitignore", "main.py", "own.py", "text.py"}
        assert (project / "main.py").read_text().endswith("forked\n")
