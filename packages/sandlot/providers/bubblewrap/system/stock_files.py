"""The files of a stock container that no package ships as they are, or that the host may have changed."""

import os
from pathlib import Path

from ....base import public_files
from ...local import python_runtime
from . import public

# Debian's own resets PATH, which would lose the box's Python and tools.
_PROFILE = """\
for folder in {folders}; do
  case ":$PATH:" in *":$folder:"*) ;; *) PATH="${{PATH:+$PATH:}}$folder" ;; esac
done
case ":$PATH:" in *":{venv}/bin:"*) ;; *) PATH="{venv}/bin:$PATH" ;; esac
export PATH

if [ "${{PS1-}}" ] && [ "${{BASH-}}" ] && [ -f /etc/bash.bashrc ]; then
  . /etc/bash.bashrc
fi
for script in /etc/profile.d/*.sh; do
  if [ -r "$script" ]; then . "$script"; fi
done
unset folder script
"""
_PAM = {
    "auth": "auth required pam_unix.so nullok\n",
    "account": "account required pam_unix.so\n",
    "password": "password required pam_unix.so sha512\n",
    "session": "session required pam_unix.so\n",
}
_PAM_FOR_ROOT = "auth sufficient pam_rootok.so\n" + "".join(_PAM.values())
_LOGIN_DEFS = f"""\
MAIL_DIR /var/mail
ENV_SUPATH PATH={python_runtime.SYSTEM_PATH}
ENV_PATH PATH=/usr/local/bin:/usr/bin:/bin
UMASK 022
UID_MIN 1000
UID_MAX 60000
GID_MIN 1000
GID_MAX 60000
USERGROUPS_ENAB yes
ENCRYPT_METHOD SHA512
"""
_SHELLS = ("sh", "bash", "rbash", "dash", "zsh", "fish")


def write(root: Path, venv: str) -> None:
    """Write those that the host's packages have not given the box."""
    shells = (f"{folder}/{name}" for name in _SHELLS for folder in ("/bin", "/usr/bin"))
    locales = public_files.read_text("/usr/share/i18n/SUPPORTED").splitlines()
    files = {
        **{f"pam.d/common-{kind}": rule for kind, rule in _PAM.items()},
        "pam.d/common-session-noninteractive": _PAM["session"],
        "pam.d/other": "".join(_PAM.values()),
        **{f"pam.d/{name}": _PAM_FOR_ROOT for name in ("su", "su-l", "runuser", "runuser-l", "chfn", "chsh")},
        "login.defs": _LOGIN_DEFS,
        "shells": "".join(f"{shell}\n" for shell in shells if os.path.exists(shell)),
        "skel/.profile": 'if [ -n "$BASH_VERSION" ] && [ -f ~/.bashrc ]; then . ~/.bashrc; fi\n',
        "skel/.bashrc": "",
        "locale.gen": "".join(f"# {line}\n" for line in locales),
        "timezone": "Etc/UTC\n",
        **dict.fromkeys(("environment", "default/locale", "fstab", "machine-id", "subuid", "subgid"), ""),
    }
    for name, content in files.items():
        if not os.path.lexists(root / "etc" / name):
            public.write(root, f"/etc/{name}", content)
    folders = python_runtime.SYSTEM_PATH.replace(":", " ")
    public.write(root, "/etc/profile", _PROFILE.format(folders=folders, venv=venv))
    public.make_folder(root, "/etc/profile.d")
    if os.path.exists("/usr/share/zoneinfo/Etc/UTC"):
        public.link(root, "/etc/localtime", "/usr/share/zoneinfo/Etc/UTC")
