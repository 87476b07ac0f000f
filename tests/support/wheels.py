import zipfile


def make_wheel(folder, package="greeter", version="1.0"):
    """A package with a command `greet` that prints hello."""
    wheel = folder / f"{package}-{version}-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr(f"{package}.py", "def main(): print('hello')")
        for name, content in {
            "METADATA": f"Metadata-Version: 2.1\nName: {package}\nVersion: {version}\n",
            "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            "entry_points.txt": f"[console_scripts]\ngreet = {package}:main\n",
            "RECORD": "",
        }.items():
            archive.writestr(f"{package}-{version}.dist-info/{name}", content)
    return wheel
