"""A TCP proxy on loopback, in front of a test's own Postgres server.

    with Proxy(url, delay=0.001) as proxy:   # each round trip takes 1 ms longer
        connect(proxy.url)
        proxy.round_trips                    # how often a client has waited for an answer
        proxy.cut()                          # drop every open connection
        proxy.lose("answer", after=2)        # the third COMMIT from now works, and is not answered
        proxy.lose("commit")                 # the next COMMIT never arrives

`lose` counts only transactions that insert. It knows them by their text, so it needs clients that
prepare no statements.
"""

import queue
import socket
import threading
import time
from contextlib import suppress
from urllib.parse import urlsplit

# A transaction ends with COMMIT, or is one statement, after which the server says that it is idle.
_COMMIT = (b"COMMIT\0", b"evidence_rows, pg_try_advisory_xact_lock")
_COMMITTED = (b"C\0\0\0\x0bCOMMIT\0", b"Z\0\0\0\x05I")


class Proxy:
    def __init__(self, url, delay=0.0):
        self.delay, self.round_trips, self.lost = delay, 0, 0
        parts = urlsplit(url)
        self._server = (parts.hostname, parts.port or 5432)
        self._listener = socket.create_server(("127.0.0.1", 0))
        user, at, _ = parts.netloc.rpartition("@")
        port = self._listener.getsockname()[1]
        plain = "&".join(filter(None, [parts.query, "sslmode=disable&gssencmode=disable"]))
        self.url = parts._replace(netloc=f"{user}{at}127.0.0.1:{port}", query=plain).geturl()
        self._links, self._losing, self._guard = set(), None, threading.Lock()

    def __enter__(self):
        self._accepting = _start(self._accept)
        return self

    def __exit__(self, *error):
        _shut(self._listener)
        self._accepting.join(5)
        self._listener.close()
        self.cut()

    def cut(self):
        """Returns how many connections there were."""
        links = list(self._links)
        for link in links:
            link.cut()
        return len(links)

    def lose(self, what, after=0):
        """`what` is "commit", "answer", or None to lose nothing after all."""
        with self._guard:
            self._losing = what and (what, after)

    def _fate(self):
        """What is lost of the COMMIT that is passing."""
        with self._guard:
            what, after = self._losing or (None, 0)
            self._losing = (what, after - 1) if after else None
            return None if after else what

    def _accept(self):
        with suppress(OSError):
            while True:
                _start(self._serve, self._listener.accept()[0])

    def _serve(self, client):
        with client, suppress(OSError), socket.create_connection(self._server) as server:
            link = _Link(self, client, server)
            self._links.add(link)
            try:
                link.run()
            finally:
                self._links.discard(link)


class _Link:
    def __init__(self, proxy, client, server):
        self.proxy, self.client, self.server = proxy, client, server
        self.asked = self.wrote = self.doomed = False
        self.answers = queue.SimpleQueue()
        for end in (client, server):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def run(self):
        others = [_start(self._pump, self._from_server), _start(self._pump, self._to_client)]
        self._pump(self._from_client)
        self.answers.put((0, b""))
        for other in others:
            other.join()

    def cut(self):
        _shut(self.client)
        _shut(self.server)

    def _pump(self, direction):
        with suppress(OSError):
            direction()
        self.cut()

    def _from_client(self):
        while data := self.client.recv(1 << 16):
            fate, self.wrote = None, self.wrote or b"INSERT INTO" in data
            if self.wrote and any(mark in data for mark in _COMMIT):
                fate, self.wrote = self.proxy._fate(), False
            if fate == "commit":
                self.proxy.lost += 1
                return
            self.asked, self.doomed = True, self.doomed or fate == "answer"
            self.server.sendall(data)

    def _from_server(self):
        while data := self.server.recv(1 << 16):
            if self.doomed and any(mark in data for mark in _COMMITTED):
                self.proxy.lost += 1
                return
            # Each piece is late by the same time, as on a long wire: delays do not add up.
            self.answers.put((time.monotonic() + self.proxy.delay, data))

    def _to_client(self):
        while (answer := self.answers.get())[1]:
            if (wait := answer[0] - time.monotonic()) > 0:
                time.sleep(wait)
            if self.asked:
                self.asked = False
                with self.proxy._guard:
                    self.proxy.round_trips += 1
            self.client.sendall(answer[1])


def _start(target, *args):
    thread = threading.Thread(target=target, args=args, daemon=True)
    thread.start()
    return thread


def _shut(end):
    with suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)
