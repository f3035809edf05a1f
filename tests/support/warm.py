"""A stand-in for `python` that saves importing torch: it forks a server that has imported the libraries.

The server has imported nothing of bench. A fork takes the caller's arguments, folder, environment and
streams, and dies with the caller. Variables that a library reads on import come too late.
"""

import gc
import json
import os
import runpy
import select
import shlex
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path

LIBRARIES = ("lightning_fabric", "matplotlib.figure", "pandas", "sklearn.metrics", "timm", "torch._dynamo")


@contextmanager
def server(folder):
    """Gives the path of the stand-in. A socket's path is limited, so the folder's must be short."""
    program, address = folder / "python", str(folder / "socket")
    caller = shlex.join([sys.executable, "-IS", __file__, "call", address])
    program.write_text(f'#!/bin/sh\nexec {caller} "$@"\n')
    program.chmod(0o755)
    with socket.create_server(address, family=socket.AF_UNIX) as listener:
        process = subprocess.Popen(
            [sys.executable, "-Pu", __file__, "serve", str(listener.fileno()), program],
            env=os.environ | {"OMP_NUM_THREADS": "1"},
            stdin=subprocess.PIPE,  # it ends when this closes
            pass_fds=[listener.fileno()],
        )
    with process:
        yield str(program)


def call(address, *arguments):
    if "submitit.local._local" in arguments:  # it needs no torch, and its process id names the job
        os.execv(sys.executable, [sys.executable, *arguments])
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(address)
        socket.send_fds(connection, [b"."], [0, 1, 2])
        connection.sendall(json.dumps([arguments, str(Path.cwd()), dict(os.environ)]).encode() + b"\n")
        code = int(connection.recv(16))
    if code < 0:
        os.kill(os.getpid(), -code)
    sys.exit(code)


def serve(listener):
    """Returns only in a fork, with what its caller sent."""
    for library in LIBRARIES:
        import_module(library)
    gc.freeze()
    callers = {}
    while True:
        ready, _, _ = select.select([sys.stdin, listener, *callers], [], [], 0.02 if callers else None)
        for connection, pid in list(callers.items()):
            is_abandoned = connection in ready or sys.stdin in ready
            if is_abandoned:
                os.kill(pid, signal.SIGKILL)
            ended, status = os.waitpid(pid, 0 if is_abandoned else os.WNOHANG)
            if ended:
                del callers[connection]
                with connection, suppress(BrokenPipeError):
                    connection.sendall(b"%d" % os.waitstatus_to_exitcode(status))
        if sys.stdin in ready:
            os._exit(0)
        if listener in ready:
            connection, _ = listener.accept()
            _, streams, _, _ = socket.recv_fds(connection, 1, 3)
            with connection.makefile() as lines:
                request = lines.readline()
            if not (pid := os.fork()):
                for number, stream in enumerate(streams):
                    os.dup2(stream, number)
            for stream in streams:
                os.close(stream)
            if not pid:
                return json.loads(request)
            callers[connection] = pid


def run_as_python(arguments, folder, environment):
    sys.stdout, sys.stderr = (os.fdopen(number, "w", buffering=1, closefd=False) for number in (1, 2))
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.path[:0] = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    flags = set()
    while arguments[0] in ("-u", "-P", "-m", "-c"):
        flags.add(arguments.pop(0))
    sys.argv = arguments
    if "-P" not in flags:
        sys.path.insert(0, folder if flags & {"-m", "-c"} else str(Path(arguments[0]).parent))
    if "-m" in flags:
        runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)
    elif "-c" in flags:
        exec(arguments[0], {"__name__": "__main__"})
    else:
        runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    if sys.argv[1] == "call":
        call(*sys.argv[2:])
    else:
        sys.executable = sys.argv[3]
        run_as_python(*serve(socket.socket(fileno=int(sys.argv[2]))))
