"""Postgres savers on the three things that they can be given."""

import inspect

from psycopg_pool import AsyncConnectionPool, ConnectionPool

from tests.support.backend import saver_class

WAYS = ["connection", "pipeline", "pool"]


def saver_on(backend, conn, cls=None, **options):
    """A saver of the backend's kind on a connection or pool. An async one is made on the loop."""
    if cls is None:
        cls, options = saver_class(backend.kind), {"policy": backend.policy, **options}

    async def make():
        return cls(conn, **options)

    return backend.wait(make()) if backend.is_async else cls(conn, **options)


def pool(backend, url=None, size=5, configure=None, timeout=30, **kwargs):
    """A pool of the backend's kind, closed with it. `configure` is a statement."""

    async def run(conn):
        if inspect.isawaitable(started := conn.execute(configure)):
            await started

    cls = AsyncConnectionPool if backend.is_async else ConnectionPool
    return backend.enter(
        cls(
            url or backend.db,
            min_size=1,
            max_size=size,
            open=False,
            timeout=timeout,
            configure=configure and backend.node(run),
            kwargs={"autocommit": True, **kwargs},
        )
    )


def open_saver(backend, way, url=None, **kwargs):
    if way == "pool":
        return saver_on(backend, pool(backend, url, **kwargs))
    return backend.open(backend.policy, db=url, pipeline=way == "pipeline")
