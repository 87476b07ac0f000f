"""The names that `tools` takes, the programs of each, and where they are in a box."""

ROOT = "/opt/tools"
VENV = "/opt/venv"
UV_PYTHON = "uv-python"
"""With a version after it, the name of one of the Pythons that come with uv."""
PROGRAMS = {
    "cargo": ("cargo", "rustc", "rustdoc", "rustfmt", "cargo-fmt", "cargo-clippy", "clippy-driver"),
    "node": ("node", "npm", "npx", "corepack"),
    "python": ("python3", "python"),
    "uv": ("uv", "uvx"),
    "go": ("go", "gofmt"),
    "java": ("java", "javac", "jar", "javadoc", "javap", "jshell", "keytool"),
    "maven": ("mvn",),
    "gradle": ("gradle",),
}
_TOOLS = {program: tool for tool, programs in PROGRAMS.items() for program in programs}


def tool_for(program: str) -> str | None:
    """Return the name in `tools` that provides a program, if the host has it. This looks at no file."""
    return _TOOLS.get(program)


def is_tool_mount(target: str) -> bool:
    return target.startswith(f"{ROOT}/")
