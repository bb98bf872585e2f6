"""Keeps a test run's traffic on loopback. Left alone, Ray, UCX and agent clients all reach outward."""

import ctypes
import fcntl
import os
import socket
import struct
import sys
from pathlib import Path

import pytest

CLONE_NEWUSER, CLONE_NEWNET = 0x10000000, 0x40000000
SIOCSIFFLAGS, IFF_UP = 0x8914, 1


def is_isolated():
    return [name for _, name in socket.if_nameindex()] == ["lo"]


def isolate():
    """Move this process, and so all that it starts, into a network namespace with nothing but loopback."""
    os.environ.update(HF_HUB_OFFLINE="1", RAY_USAGE_STATS_ENABLED="0", DO_NOT_TRACK="1")
    if sys.platform != "linux" or is_isolated():
        return
    uid, gid = os.geteuid(), os.getegid()
    if ctypes.CDLL(None).unshare(CLONE_NEWNET | (CLONE_NEWUSER if uid else 0)):
        return
    if uid:
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{uid} {uid} 1")
        Path("/proc/self/gid_map").write_text(f"{gid} {gid} 1")
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))


def require_isolation():
    if not is_isolated():
        pytest.skip("needs a network namespace of its own: run as root, or allow user namespaces")
