"""`create(requirements=...)`."""

import hashlib

import pytest

from sandlot import CommandFailed, InvalidArgument
from sandlot.project.pushes import make_pushes
from sandlot.project.requirements import read_requirements
from support import trees
from support.wheels import make_wheel

TEXT = "# Caf\u00e9\nsix==1.16.0 \\\n  --hash=sha256:00  # why\n\nidna; os_name == 'posix'\n"


def lines(path, push=None):
    """What pip is given, file by file."""
    texts = read_requirements(path, make_pushes(push)).texts("/work dir").values()
    return [[" ".join(line.split()) for line in text.splitlines() if line] for text in texts]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_as_people_save_it(tmp_path, encoding, newline):
    (tmp_path / "r.txt").write_bytes(TEXT.strip().replace("\n", newline).encode(encoding))
    assert lines(tmp_path / "r.txt") == [["six==1.16.0 --hash=sha256:00", "idna; os_name == 'posix'"]]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("-e .", "-e '/work dir'"),
        ("--editable=..[dev]", "-e '/work dir[dev]'"),
        ("-e file:.#egg=mine", "-e '/work dir'"),
        (".\\libs\\x ; os_name == 'posix'", "/work dir/./libs/x ; os_name == 'posix'"),
        ("x[a] @ file://{project}/libs/x", "x[a] @ file:///work%20dir/./libs/x"),
        ("-f ../libs", "-f '/work dir/./libs'"),
        ("/opt/in/the/image", None),
        ("x @ https://example.com/x.zip", None),
        ("https://example.com/x.whl", None),
        ("-e git+https://example.com/x.git#egg=x", None),
        ("--index-url https://example.com/simple", None),
        ("zope.interface>=5 ; platform_version == 'a/b'", None),
    ],
)
def test_local_paths_lead_into_the_pushed_folder(tmp_path, line, expected):
    files = {
        "pyproject.toml": "",
        "libs/x/setup.py": "",
        "requirements/dev.txt": line.format(project=tmp_path),
    }
    trees.write(tmp_path, files)
    assert lines(tmp_path / "requirements/dev.txt", tmp_path) == [[expected or line]]


def test_the_dependencies_of_a_pyproject(tmp_path):
    (tmp_path / "pyproject.toml").write_text('[project]\nname = "a"\ndependencies = ["six", "idna>=3"]')
    assert lines(tmp_path / "pyproject.toml") == [["six", "idna>=3"]]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("uv.lock", "", "uv export"),
        ("pylock.toml", "", "uv pip install -r pylock.toml"),
        ("environment.yml", "", "not in pip's requirements format"),
        ("pyproject.toml", '[project]\ndynamic = ["dependencies"]', "pip install -e"),
        ("pyproject.toml", "[", "not TOML"),
        ("numpy", None, "use packages="),
        ("r.txt", "-e .", "Add push="),
        ("r.txt", "-r r.txt", "includes itself"),
        ("r.txt", "-c missing.txt", r"missing\.txt does not exist.*r\.txt includes it"),
        ("r.txt", "s\0i\0x\0", "not text"),
    ],
)
def test_what_is_refused(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_text(content)
    with pytest.raises(InvalidArgument, match=message):
        lines(tmp_path / name)


@pytest.mark.parametrize("target", ["../../private.txt", ".env", "link.txt", "notes.md", ".aws/keys.txt"])
def test_an_include_brings_no_other_file_of_the_host_into_a_box(tmp_path, target):
    (tmp_path / "private.txt").write_text("private")
    files = {"r.txt": f"-r {target}", ".env": "A=1", "notes.md": "", ".aws/keys.txt": "", ".git/HEAD": ""}
    project = trees.write(tmp_path / "code/project", files)
    (project / "link.txt").symlink_to(tmp_path / "private.txt")
    with pytest.raises(InvalidArgument, match="not a requirements file of the same project"):
        lines(project / "r.txt")


@pytest.mark.parametrize("target", ["../../.git-credentials", "../../private.txt", ".env"])
def test_nor_does_a_file_that_is_a_symlink(tmp_path, target):
    trees.write(tmp_path, {".git-credentials": "https://me:hunter2@a.test", "private.txt": "hunter2"})
    project = trees.write(tmp_path / "code/project", {".env": "hunter2"})
    (project / "requirements.txt").symlink_to(target)
    with pytest.raises(InvalidArgument, match="not a requirements file of the same project"):
        lines(project / "requirements.txt")


def test_a_symlink_within_the_project_is_followed(tmp_path):
    trees.write(tmp_path, {"requirements/dev.txt": "-r base.txt", "requirements/base.txt": "six"})
    (tmp_path / "requirements.txt").symlink_to("requirements/base.txt")
    assert lines(tmp_path / "requirements.txt") == [["six"]]


def test_a_project_without_git_does_not_include_its_neighbours_files(tmp_path):
    files = {"passwords.txt": "hunter2", "a/requirements.txt": "-r ../passwords.txt", "base.txt": "six"}
    trees.write(tmp_path, files | {"requirements/dev.txt": "-r ../base.txt"})
    trees.write(tmp_path, {"docs/r.txt": "-r ../requirements-dev.txt", "requirements-dev.txt": "idna"})
    with pytest.raises(InvalidArgument, match="not a requirements file of the same project"):
        lines(tmp_path / "a/requirements.txt")
    assert lines(tmp_path / "requirements/dev.txt")[1] == ["six"]
    assert lines(tmp_path / "docs/r.txt")[1] == ["idna"]


@pytest.mark.parametrize(
    "line", ["a/" * 20_000 + " " * 20_000 + "@", "./" + "[" * 40_000 + "@"], ids=range(2)
)
def test_a_line_too_long_to_be_a_path_is_left_to_pip(tmp_path, line):
    (tmp_path / "r.txt").write_text(line)
    assert lines(tmp_path / "r.txt") == [[" ".join(line.split())]]


@pytest.mark.slow
def test_includes_and_hashes_are_installed_and_watched(sandlot_create, own_state, tmp_path):
    project = trees.write(tmp_path / "project", {"requirements/dev.txt": "-r ../base.txt\n", "a.py": "a"})
    digest = hashlib.sha256(make_wheel(project).read_bytes()).hexdigest()
    base = "--no-index\n-f .\ngreeter==1.0 --hash=sha256:{}\n"
    (project / "base.txt").write_text(base.format(digest), "utf-16")
    arguments = {"push": project, "requirements": project / "requirements/dev.txt"}
    assert sandlot_create(**arguments).run("greet").stdout == "hello\n"
    (project / "a.py").write_text("edited")
    assert sandlot_create(**arguments).setup.cached
    (project / "base.txt").write_text(base.format("0" * 64))
    with pytest.raises(CommandFailed, match=r"(?s)requirements failed.*DO NOT MATCH THE HASHES"):
        sandlot_create(**arguments)


@pytest.mark.slow
def test_an_editable_install_follows_the_source(sandlot_create, own_state, tmp_path):
    manifest = '[project]\nname = "mine"\nversion = "1"\n'
    files = {"pyproject.toml": manifest, "r.txt": "-e .", "src/mine/__init__.py": "", "src/mine/a.py": ""}
    project = trees.write(tmp_path / "project", files)
    sandlot_create(push=project, requirements=project / "r.txt")
    (project / "src/mine/a.py").rename(project / "src/mine/b.py")
    box = sandlot_create(push=project, requirements=project / "r.txt")
    box.run("python -c 'import mine.b' && ! python -c 'import mine.a'", cwd="/").check()
    assert box.setup.cached and not box.diff()
