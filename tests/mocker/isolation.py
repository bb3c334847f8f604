"""Keeps Dynamo off the network. Its ZeroMQ sockets bind every address, so it gets a namespace with only loopback."""

import ctypes
import fcntl
import os
import socket
import struct
import sys
from pathlib import Path

from errors import HarnessError

CLONE_NEWUSER = 0x1000_0000
CLONE_NEWNET = 0x4000_0000
SIOCSIFFLAGS = 0x8914
IFF_UP = 1


def isolate() -> None:
    """Moves this process and its later children. Sockets that are open already stay in the old namespace.

    Call it before any thread starts, since only a process with one thread can enter a user namespace.
    """
    if sys.platform != "linux":
        raise HarnessError("Dynamo must run in a network namespace, and only Linux has those")
    try:
        _enter_namespace()
        with socket.socket() as control:
            fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    except OSError as error:
        raise HarnessError(
            f"cannot make a network namespace ({error.strerror}), and without one Dynamo would listen on every "
            "address; run as root with CAP_SYS_ADMIN, or allow unprivileged user namespaces"
        ) from error


def _enter_namespace() -> None:
    try:
        _unshare(CLONE_NEWNET)
    except PermissionError:
        # An ordinary user has that right inside a user namespace of their own.
        user, group = os.geteuid(), os.getegid()
        _unshare(CLONE_NEWUSER | CLONE_NEWNET)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")


def _unshare(flags: int) -> None:
    """Python has `os.unshare` only from 3.12."""
    if ctypes.CDLL(None, use_errno=True).unshare(flags) != 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
