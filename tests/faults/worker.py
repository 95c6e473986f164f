"""A worker process. It takes any open thread, whoever else is on it, until it is told to end."""

import ctypes
import faulthandler
import logging
import random
import signal
import sqlite3
import time
from contextlib import nullcontext
from typing import NamedTuple

import psycopg
from psycopg_pool.base import AttemptWithBackoff

from langgraph_evidence import Policy, ReceiptRefused
from langgraph_evidence.requests import meter
from langgraph_evidence.store import lease
from tests.faults import app, served
from tests.support.backend import Backend
from tests.support.pools import open_saver

WORKERS, OPEN_THREADS, LEASE_SECONDS = 4, 5, 1.0
UPKEEP = "delete", "prune", "erase_text", "erase_thread"


class Desk(ctypes.Structure):
    """One worker's part of the board."""

    _fields_ = (
        ("thread", ctypes.c_int),
        ("since", ctypes.c_double),  # When its present call began, or 0.
        ("order", ctypes.c_char * 16),  # Upkeep to do. It stays until it is done.
    )


class Board(ctypes.Structure):
    """Memory that the harness and the workers share. It has no lock that a kill could leave."""

    _fields_ = (
        ("open", ctypes.c_int * OPEN_THREADS),
        ("desks", Desk * WORKERS),
        ("closing", ctypes.c_bool),
    )


class Failure(NamedTuple):
    thread: str | None
    name: str
    message: str
    of_database: bool

    @classmethod
    def of(cls, error, thread=None):
        lost = psycopg.OperationalError, psycopg.errors.IdleInTransactionSessionTimeout
        of_database = isinstance(error, (*lost, sqlite3.OperationalError))
        of_database |= str(error).startswith("cannot connect to Postgres")
        return cls(thread, type(error).__name__, str(error)[:300], of_database)


def work(setting, number, life, board, outside):
    logging.disable()
    faulthandler.register(signal.SIGUSR1)
    lease.SECONDS = LEASE_SECONDS
    meter.MANY = 2  # So that a customer gets a running total.
    served.hurry()
    AttemptWithBackoff.INITIAL_DELAY = 0.05  # A pool would sit out a restart for a second.
    rng, policy = random.Random(f"{setting.seed} {life}"), Policy.from_file(setting.policy)
    postgres = "://" in setting.db
    kind = ("async-" if number % 2 else "") + ("postgres" if postgres else "sqlite")
    db = f"{setting.db}&application_name=worker{number}" if postgres else setting.db
    # A pool lives through faults. A single connection is opened anew after any error.
    pooled = postgres and number != 2
    while not board.closing:
        try:
            with Backend(kind, db, policy, setup=False) as backend:
                if pooled:
                    backend.saver = open_saver(backend, "pool", size=2, prepare_threshold=None)
                desk, beside = board.desks[number], nullcontext(lambda: True)
                clerk = (served if setting.served else app).Clerk(
                    backend, setting, outside.send, rng
                )
                if setting.served:
                    beside = served.serving(clerk, desk, Failure.of)
                with beside as is_running:
                    while not board.closing and is_running():
                        if not _turn(clerk, board, desk) and postgres and not pooled:
                            break
        except Exception as error:
            outside.send(Failure.of(error))
            time.sleep(0.05)


def _turn(clerk, board, desk):
    """One call. False if it failed."""
    rng, tell = clerk.rng, clerk.tell
    taken = [other.thread for other in board.desks if other.since] or list(board.open)
    # An order may have to wait for a thread that only this worker is left to move on.
    order = desk.order.decode() if rng.random() < 0.7 else ""
    erasing = any(other.order.startswith(b"erase") for other in board.desks)
    edits = not order and rng.random() < (0.4 if erasing else 0.03)
    if clerk.setting.served and not order:
        desk = Desk()  # The board is to show what the `Worker` is on.
    desk.thread = rng.choice(taken if order or edits else board.open)
    desk.since, name = time.monotonic(), f"t{desk.thread}"
    try:
        if order:
            if getattr(clerk, order)(name):
                desk.order = b""
        elif edits:
            clerk.edit(name)
        elif (finished := clerk.advance(name)) is not None:
            tell(("finished" if finished else "step", name))
    except ReceiptRefused as refused:
        tell(("refused", refused.code))
    except Exception as error:
        tell(Failure.of(error, name))
        time.sleep(0.02)
        return False
    finally:
        desk.since = 0
    return True
