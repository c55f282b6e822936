"""python preloaded.py SOCKET: imports the stack once, and forks for each launch that asks at SOCKET.
python preloaded.py SOCKET SCRIPT ARGUMENT ...: asks, and ends as that launch does.
"""

import os
import runpy
import signal
import sys
import threading
from importlib import import_module
from multiprocessing.connection import Client, Listener


def _launch(connection) -> None:
    words, variables, folder = connection.recv()
    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if not (child := os.fork()):
        os.environ.update(variables)
        os.chdir(folder)
        sys.argv, sys.path[0] = words, os.path.dirname(words[0])  # noqa: PTH120
        runpy.run_path(words[0], run_name="__main__")
        os._exit(0)
    threading.Thread(target=lambda: (connection.poll(None), os.killpg(0, signal.SIGKILL))).start()
    connection.send(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    sys.exit()


def serve(address: str) -> None:
    for module in ("transformers.trainer", "transformers.models.llama.modeling_llama", "peft"):
        import_module(module)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    listener = Listener(address)
    print("ready", flush=True)
    while True:
        with listener.accept() as connection:
            if not os.fork():
                _launch(connection)


if __name__ == "__main__":
    if len(sys.argv) == 2:
        serve(sys.argv[1])
    with Client(sys.argv[1]) as asking:
        asking.send((sys.argv[2:], dict(os.environ), os.getcwd()))  # noqa: PTH109
        sys.exit(asking.recv())
