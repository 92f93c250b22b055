"""Makes the Nth operation of a kind fail, counted over a test's process and its workers."""

import _pyio
import builtins
import errno
import functools
import io
import json
import mmap
import os
import resource
import socket
import sqlite3
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

import serve
from serve.checkpoints import reader
from serve.cluster import launcher

ERRNOS = {
    "open": errno.EMFILE,
    "read": errno.EIO,
    "write": errno.ENOSPC,
    "spawn": errno.EAGAIN,
    "allocate": errno.ENOMEM,
}
_PRODUCT, _TESTS = str(Path(serve.__file__).parent), str(Path(__file__).parent.parent)
_LINE = 160  # bytes of the log for each operation
_pread, _write = os.pread, os.write


class Injector:
    """Processes share a plan and a log as files. An operation's number is its line in the log."""

    def __init__(self, folder):
        self.folder = folder
        self._plan = os.open(folder / "plan", os.O_RDWR | os.O_CREAT)
        self._log = os.open(folder / "log", os.O_RDWR | os.O_CREAT | os.O_APPEND)
        self._lock, self._seen, self._rounds = threading.RLock(), set(), 0

    @contextmanager
    def armed(self, kind, numbers, repeats, resume=False):
        """Fail the operations with these `numbers`, from 1 or, to `resume`, from the last plan's.

        Until the first fault, and without `repeats`, each call stack of a process counts only once.
        """
        if not resume:
            self._rounds += 1
            os.ftruncate(self._log, 0)
        plan = [self._rounds, kind, numbers.start, numbers.stop, numbers.step, repeats]
        os.pwrite(self._plan, json.dumps(plan).ljust(_LINE).encode(), 0)
        try:
            yield
        finally:
            os.ftruncate(self._plan, 0)

    def operations(self):
        """Where each operation of the latest plan was called from."""
        return [line.strip() for line in (self.folder / "log").read_text().splitlines()]

    def install(self, set_attribute):
        for kind, owner, name, fail in _operations():
            set_attribute(owner, name, self._wrap(kind, getattr(owner, name), fail))

        def opener(*args, real=io.open, **options):
            # Python's own version of `open` goes through os.open, os.read and os.write.
            traced = self._read_plan() and _product_stack(sys._getframe(1))
            return (_pyio.open if traced else real)(*args, **options)

        set_attribute(builtins, "open", opener)
        set_attribute(io, "open", opener)

    def _wrap(self, kind, real, fail):
        @functools.wraps(real, updated=())
        def operation(*args, **options):
            if self._fails(kind, real, sys._getframe(1)):
                return fail(OSError(ERRNOS[kind], os.strerror(ERRNOS[kind])), real, args, options)
            return real(*args, **options)

        return operation

    def _read_plan(self):
        return json.loads(plan) if (plan := _pread(self._plan, _LINE, 0)) else None

    def _fails(self, kind, function, frame):
        plan = self._read_plan()
        if not plan or plan[1] != kind or not (stack := _product_stack(frame)):
            return False
        round_, _, *numbers, repeats = plan
        with self._lock:
            key = round_, function, *stack
            if os.fstat(self._log).st_size // _LINE < numbers[0]:
                if key in self._seen and not repeats:
                    return False
            elif function.__name__ in ("send", "recv_into"):
                return False  # a worker needs its socket to report the first fault
            self._seen.add(key)
            place = f"{function.__name__} from {' < '.join(stack)}"[: _LINE - 1]
            _write(self._log, f"{place:{_LINE - 1}}\n".encode())
            return os.lseek(self._log, 0, os.SEEK_CUR) // _LINE in range(*numbers)


def _product_stack(frame):
    """The product's frames, unless the call is for an import, or for the tests themselves."""
    stack = []
    while frame:
        file = frame.f_code.co_filename
        if file.startswith(_PRODUCT):
            stack.append(f"{os.path.basename(file)}:{frame.f_lineno}")
        elif not stack and (file.startswith(_TESTS) or "importlib._bootstrap" in file):
            return []
        frame = frame.f_back
    return stack


def _operations():
    """Each kind's functions, and how each one really fails."""
    for name in "open", "scandir", "memfd_create":
        yield "open", os, name, _raises()
    yield "open", socket, "socketpair", _raises()
    yield "open", socket, "create_connection", _raises()
    yield "open", socket, "create_server", _raises()
    yield "open", sqlite3, "connect", _raises(sqlite3.OperationalError)
    yield "open", reader, "list_tensors", _without_descriptors
    for owner, name in (os, "read"), (os, "pread"), (socket.socket, "recv_into"):
        yield "read", owner, name, _raises()
    for name in "write", "fsync", "rename", "replace", "mkdir":
        yield "write", os, name, _raises()
    yield "write", socket.socket, "send", _raises()
    yield "write", safetensors.torch, "save_file", _raises(safetensors.SafetensorError)
    yield "spawn", launcher.subprocess, "Popen", _raises()
    yield "spawn", threading.Thread, "start", _raises(RuntimeError)
    for name in "empty", "zeros", "cat":
        yield "allocate", torch, name, _raises(RuntimeError)
    for name in "empty", "zeros":
        yield "allocate", np, name, _raises(MemoryError)
    yield "allocate", mmap, "mmap", _raises()


def _raises(kind=None):
    def fail(error, *_):
        raise kind(error.strerror) if kind else error

    return fail


def _without_descriptors(error, real, args, options):
    """For native code, whose own account of the failure is what the product must cope with."""
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        return real(*args, **options)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
