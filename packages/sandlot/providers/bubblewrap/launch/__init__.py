"""The launcher: a small process, one for each owner, that forks to start each box.

A fork of it joins the box's cgroups, mounts the box's root, and becomes bubblewrap. Doing that here costs
about a millisecond, where a chain of `unshare`, `sh` and `mount` costs several and a fork of the owner is
unsafe. It also works the same with every bubblewrap, of which only the newest can mount an overlay.

When its owner disconnects or dies, it exits, and the kernel kills every box that it started.

It needs privilege to mount. Root has that. For anyone else it runs as root of a user namespace.

`launcher_main.py` loads this folder as a package of its own, so it imports nothing else of sandlot. Import
at the top of a module, since a launcher may outlive these files, and import little: each module slows every
fork. That is why it has the C halves of `signal` and `socket`, and marshal for JSON.
"""

# Mounts are put together here, in a mount namespace that nothing else sees.
STAGE = "/tmp"
# Where bubblewrap finds its filter and its report, and the guest a socket to send its proxy's listener on.
PASSED_FDS = SECCOMP_FD, INFO_FD, LISTENER_FD = 3, 4, 5
# The guest writes the box's /proc/meminfo through this. The file is on the stage, which bounds its size.
MEMINFO_FD = 6
# The launcher's argument if it is not root's: whether it has a user namespace already, or must make one.
IN_NAMESPACE, OWN_NAMESPACE = "--in-namespace", "--own-namespace"
NO_CAPABILITIES = "its children are denied their capabilities"
# What the box's root may do, in its own user namespace. These are a Docker container's, less NET_RAW, which
# opens more of the kernel, and MKNOD and AUDIT_WRITE, which do nothing in a user namespace.
CAPABILITIES = {
    "CAP_CHOWN": 0,
    "CAP_DAC_OVERRIDE": 1,
    "CAP_FOWNER": 3,
    "CAP_FSETID": 4,
    "CAP_KILL": 5,
    "CAP_SETGID": 6,
    "CAP_SETUID": 7,
    "CAP_SETPCAP": 8,
    "CAP_NET_BIND_SERVICE": 10,
    "CAP_SYS_CHROOT": 18,
    "CAP_SETFCAP": 31,
}
# Only the guest has this one. It allows nothing in a user namespace, but the kernel lets no process trace
# another that has a capability which it lacks, or lower that one's priority.
GUEST_CAPABILITY = ("CAP_WAKE_ALARM", 35)
