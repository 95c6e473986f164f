"""A console on a free port of this machine: in a thread, or as the real command."""

import re
import signal
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import uvicorn

_MAIN = "import sys; from langgraph_evidence.cli import main; sys.exit(main())"


@contextmanager
def in_thread(make_app):
    """`make_app(origin)` gives the ASGI application. Yields the origin."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        origin = f"http://localhost:{listener.getsockname()[1]}"
        config = uvicorn.Config(make_app(origin), log_config=None, ws="none", lifespan="off")
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        try:
            yield origin
        finally:
            server.should_exit = True
            thread.join(10)


@contextmanager
def command(*args):
    """Yields its `url`. After Ctrl-C has ended it, that also has what it `said` and its `code`."""
    line = [sys.executable, "-c", _MAIN, *map(str, args)]
    streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(line, **streams) as process:
        served = SimpleNamespace(said="")
        try:
            while not (found := re.search(r"https?://[a-z.]*localhost:\d+", served.said)):
                told = process.stderr.readline()
                assert told, served.said
                served.said += told
            served.url = found[0]
            yield served
            process.send_signal(signal.SIGINT)
            process.wait(20)
            served.said, served.code = served.said + process.stderr.read(), process.returncode
        finally:
            process.kill()
