"""The Python files that local boxes are given."""

from sandlot.providers.local import python_runtime


def test_pip_is_copied_while_another_process_compiles_it(tmp_path, monkeypatch):
    (cache := tmp_path / "site/pip/__pycache__").mkdir(parents=True)
    (cache / "a.cpython-311.pyc").touch()
    # Like a temporary file that is listed, and then renamed before it is opened.
    (cache / "b.cpython-311.pyc.1400756").symlink_to("gone")
    monkeypatch.setattr(python_runtime, "_pip", lambda: cache.parent)
    (runtime := tmp_path / "runtime").mkdir()
    python_runtime.install(runtime)
    assert [path.name for path in (runtime / "pip/pip/__pycache__").iterdir()] == ["a.cpython-311.pyc"]
