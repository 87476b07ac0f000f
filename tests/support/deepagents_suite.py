"""langchain-tests' own suite for sandboxes.

Seven of its tests contradict deepagents 0.7, in which `write` overwrites, and `glob` gives absolute
paths of files alone. Each is expected to fail, and has a twin that tests today's behaviour.
"""

import pytest
from langchain_tests.integration_tests import SandboxIntegrationTests


def outdated(name, reason):
    @pytest.mark.xfail(strict=True, raises=AssertionError, reason=f"deepagents 0.7 {reason}")
    def test(self, sandbox_backend, sandbox_test_root):
        getattr(SandboxIntegrationTests, name)(self, sandbox_backend, sandbox_test_root)

    return test


class SandboxSuite(SandboxIntegrationTests):
    """Subclass it, and give it a `sandbox` fixture."""

    test_write_existing_file_fails = outdated("test_write_existing_file_fails", "overwrites")
    test_glob = outdated("test_glob", "wants absolute paths")
    test_glob_basic_pattern = outdated("test_glob_basic_pattern", "wants absolute paths")
    test_glob_hidden_files_explicitly = outdated("test_glob_hidden_files_explicitly", "wants absolute paths")
    test_glob_with_character_class = outdated("test_glob_with_character_class", "wants absolute paths")
    test_glob_with_question_mark = outdated("test_glob_with_question_mark", "wants absolute paths")
    test_glob_with_directories = outdated("test_glob_with_directories", "wants files alone")

    def test_write_existing_file_overwrites(self, sandbox_backend, sandbox_test_root):
        path = f"{sandbox_test_root}/existing.txt"
        assert sandbox_backend.write(path, "First content").error is None
        assert sandbox_backend.write(path, "Second").error is None
        assert sandbox_backend.execute(f"cat {path}").output == "Second"

    @pytest.mark.parametrize(
        ("pattern", "files", "expected"),
        [
            pytest.param("*.py", "x.py y.txt", "x.py", id="glob"),
            pytest.param("*.txt", "file1.txt file2.txt file3.py", "file1.txt file2.txt", id="basic_pattern"),
            pytest.param(".*", ".hidden1 .hidden2 visible.txt", ".hidden1 .hidden2", id="hidden_files"),
            pytest.param("f[1-2].txt", "f1.txt f2.txt f3.txt fA.txt", "f1.txt f2.txt", id="character_class"),
            pytest.param("f?.txt", "f1.txt f2.txt f10.txt", "f1.txt f2.txt", id="question_mark"),
            pytest.param("*", "file.txt dir1/.keep dir2/.keep", "file.txt", id="directories"),
        ],
    )
    def test_glob_gives_absolute_paths_of_files(
        self, sandbox_backend, sandbox_test_root, pattern, files, expected
    ):
        for name in files.split():
            sandbox_backend.write(f"{sandbox_test_root}/{name}", "content")
        found = sandbox_backend.glob(pattern, path=sandbox_test_root).matches
        assert [match["path"] for match in found] == [
            f"{sandbox_test_root}/{name}" for name in expected.split()
        ]
