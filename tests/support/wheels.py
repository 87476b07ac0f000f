import zipfile


def make_wheel(folder):
    """A package called greeter, with a command `greet` that prints hello."""
    wheel = folder / "greeter-1.0-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("greeter.py", "def main(): print('hello')")
        for name, content in {
            "METADATA": "Metadata-Version: 2.1\nName: greeter\nVersion: 1.0\n",
            "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            "entry_points.txt": "[console_scripts]\ngreet = greeter:main\n",
            "RECORD": "",
        }.items():
            archive.writestr(f"greeter-1.0.dist-info/{name}", content)
    return wheel
