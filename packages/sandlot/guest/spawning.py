"""Starting a program in a session of its own, with the descriptors that `posix_spawn`'s actions give it."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import errno
import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

Actions = list[tuple["Any", ...]]
CALL = -1
"""An action that `posix_spawn` lacks: call a function in the new process. It must come last."""
# Python ignores these, and a child would inherit that.
_RESTORED = (_signal.SIGPIPE, _signal.SIGXFSZ)
_PLAIN = frozenset("abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789 _-+./:,=@")
# `true` and `false` are builtins too, but without arguments the programs of those names do just the same.
_BUILTINS = frozenset(
    """. : alias bg bind break builtin caller case cd command compgen complete compopt continue coproc declare
    dirs disown do done echo elif else enable esac eval exec exit export fc fg fi for function getopts hash
    help history if in jobs kill let local logout mapfile popd printf pushd pwd read readarray readonly return
    select set shift shopt source suspend test then time times trap type typeset ulimit umask unalias unset
    until wait while""".split()  # noqa: SIM905
)
# With any of these, bash would do more than start the program.
_BASH_VARIABLES = ("BASH", "SHELLOPTS", "POSIXLY_CORRECT", "EXECIGNORE", "PWD", "SHLVL")
# A helper looks for the box's programs and settings by these.
_HELPER_VARIABLES = ("PATH", "HOME", "JAVA_HOME")


def simple_words(script: str, env: dict[str, str]) -> list[str] | None:
    """The words of a script that needs no shell, such as `ls -l`. Bash takes longer to start than most."""
    if len(script) > 4096 or not _PLAIN.issuperset(script) or not (words := script.split()):
        return None
    if words[0] in _BUILTINS or "=" in words[0] or (words[0] in ("true", "false") and words[1:]):
        return None
    return None if "PATH" not in env or any(name.startswith(_BASH_VARIABLES) for name in env) else words


def shell_environment(env: dict[str, str], program: str) -> dict[str, str]:
    """The environment that bash would give the program."""
    return {**env, "PWD": os.getcwd(), "SHLVL": "0", "_": program}


def spawn(path: str, argv: list[Any], env: dict[str, str], actions: Actions) -> int:
    if actions and actions[-1][0] == CALL:
        return _fork_and_execute(path, argv, env, actions)
    try:
        return os.posix_spawn(path, argv, env, file_actions=actions, setsid=True, setsigdef=_RESTORED)
    except NotImplementedError:
        # A Python that was built for old systems, as conda's is, has no `setsid` there.
        return _fork_and_execute(path, argv, env, actions)


def _fork_and_execute(path: str, argv: list[Any], env: dict[str, str], actions: Actions) -> int:
    # Like every descriptor of the guest's, this pipe closes when the program starts.
    read_end, write_end = os.pipe()
    try:
        try:
            if not (pid := os.fork()):
                try:
                    _leave_guest(actions, session=True)
                    os.execve(path, argv, env)
                except OSError as error:
                    os.write(write_end, b"%d" % (error.errno or errno.EIO))
                finally:
                    os._exit(126)
        finally:
            os.close(write_end)
        failure = os.read(read_end, 16)
    finally:
        os.close(read_end)
    if failure:
        os.waitpid(pid, 0)
        raise OSError(int(failure), os.strerror(int(failure)))
    return pid


def exec_in_fork(path: str, argv: list[Any], env: dict[str, str], actions: Actions) -> int:
    """Execute a program in a fork of the guest. A failure is reported as a shell would."""
    status = 126
    try:
        close_others(_leave_guest(actions, session=True))
        os.execve(path, argv, env)
    except OSError as error:
        message, status = start_failure(path, error)
        os.write(2, message)
    finally:
        os._exit(status)


def run_helper(name: str, env: dict[str, str], actions: Actions) -> int:
    """In a fork of the guest: run the `main` of one of its modules."""
    status = 1
    try:
        close_others(_leave_guest(actions, session=False))
        os.environ.update((key, env[key]) for key in _HELPER_VARIABLES if key in env)
        __import__(f"{__package__}.{name}", fromlist=["main"]).main()
        status = 0
    except BaseException as error:
        os.write(2, repr(error).encode())
    finally:
        os._exit(status)


def start_failure(program: str, error: OSError) -> tuple[bytes, int]:
    missing = error.errno == errno.ENOENT
    why = "command not found" if missing else error.strerror
    if error.errno == errno.EAGAIN:
        why = "cannot start: the box has reached its limit on processes"
    return os.fsencode(f"sandlot: {program[:500]}: {why}\n"), 127 if missing else 126


def _leave_guest(actions: Actions, *, session: bool) -> list[int]:
    """Reset a fork's signals and descriptors. Returns those that it should keep."""
    if session:
        os.setsid()
        for number in _RESTORED:
            _signal.signal(number, _signal.SIG_DFL)
    _signal.set_wakeup_fd(-1)
    _signal.signal(_signal.SIGCHLD, _signal.SIG_DFL)
    kept = []
    for action, *given in actions:
        if action == CALL:
            given[0]()
            continue
        source, target = (os.open(*given[1:]), given[0]) if action == os.POSIX_SPAWN_OPEN else given
        os.dup2(source, target)
        os.set_inheritable(target, True)
        kept.append(target)
    return kept


def close_others(kept: list[int]) -> None:
    """Close every descriptor but `kept` and the three standard ones."""
    start = 3
    for end in (*sorted(kept), os.sysconf("SC_OPEN_MAX")):
        if end >= start:
            if end > start:
                os.closerange(start, end)
            start = end + 1
