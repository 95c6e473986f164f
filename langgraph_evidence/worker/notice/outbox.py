"""One destination's notices: sending them one at a time, trying again, and recording each.

Nothing here waits for a destination. Each try has a thread of its own, which touches no database
and does not keep the process alive.
"""

from __future__ import annotations

import random
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from math import inf
from pathlib import Path

from langgraph_evidence.requests import notices
from langgraph_evidence.requests.notices import Notice
from langgraph_evidence.runs.plan import drive
from langgraph_evidence.runs.redact import describe
from langgraph_evidence.runs.writer import Writer
from langgraph_evidence.worker.notice import senders
from langgraph_evidence.worker.notice.destinations import Destination, Send
from langgraph_evidence.worker.notice.lookout import logger, read

LONGEST_DELAY, LONGEST_PAUSE = 900, 60
"""In seconds: between the tries of one notice, and between any tries at a failing destination."""
STANDBY_SECONDS = 15.0
_MAX_HANGING, PROBE_SECONDS = 4, 300.0
"""While so many calls have never returned, a new one is made only this often."""
Start = Callable[[Send, Notice], Future[object]]


@dataclass
class _Item:
    notice: Notice
    added: float
    tried: float = -inf
    failures: int = 0
    not_before: float = -inf
    accepted: bool = False
    """Only its row is still to be written."""


@dataclass
class _Try:
    item: _Item
    answer: Future[object]
    overdue: bool = False


class Outbox:
    def __init__(self, writer: Writer, destination: Destination) -> None:
        self._writer, self.destination = writer, destination
        self._items: dict[str, _Item] = {}
        self._tries: list[_Try] = []
        self._failures, self._paused_until = 0, -inf
        self._hanging, self._begun = 0, -inf
        """The calls that have not returned since a notice was last accepted."""
        self._standby = 0.0
        """How long to leave a new notice to other workers. No lock says who sends: a worker that
        finds its notice sent by another stands by, until it has had to send one itself."""

    @property
    def is_sending(self) -> bool:
        return not all(each.overdue for each in self._tries)

    def add(self, notice: Notice) -> None:
        if self.destination.is_owed(notice):
            self._items.setdefault(notice.id, _Item(notice, time.monotonic()))

    def collect(self) -> None:
        """Deal with the answers that have come, and with those that are overdue."""
        for each in list(self._tries):
            if each.answer.done():
                self._tries.remove(each)
                if (error := each.answer.exception()) is None:  # Even if it was late.
                    self._failures, self._paused_until = 0, -inf
                    self._hanging = 0
                    self._record(each.item)
                elif each.overdue:
                    self._hanging = max(self._hanging - 1, 0)
                else:
                    self._not_accepted(each.item, _why(error))
            elif not each.overdue and time.monotonic() > each.item.tried + senders.SECONDS:
                each.overdue = True
                self._hanging += 1
                self._not_accepted(each.item, f"it gave no answer in {senders.SECONDS:g} seconds")

    def begin(self, start: Start, once_since: float | None) -> bool:
        """Take up the next notice, if one is due. With `once_since`, none that was tried since."""
        now = time.monotonic()
        hangs = self._hanging >= _MAX_HANGING and now < self._begun + PROBE_SECONDS
        if self.is_sending or hangs or now < self._paused_until:
            return False
        ready = (item for item in self._items.values() if item.not_before <= now)
        if once_since is None:
            item = next((each for each in ready if each.added + self._standby <= now), None)
        else:
            item = next((each for each in ready if each.tried < once_since), None)
        if item is None:
            return False
        item.tried = self._begun = now
        if item.accepted:
            self._record(item)
        elif self._is_still_owed(item):
            self._tries.append(_Try(item, start(self.destination.send, item.notice)))
        return True

    def _is_still_owed(self, item: _Item) -> bool:
        session = self._writer.session
        try:
            now = read(self._writer, notices.refreshed(session.log, session.policy, item.notice))
        except Exception as error:
            logger.error("notice %s cannot be read: %s", item.notice.id, describe(error))
            self._put_off(item)
            return False
        if now and self.destination.is_owed(now):
            return True
        if now:
            self._stand_by()
        del self._items[item.notice.id]
        return False

    def _record(self, item: _Item) -> None:
        notice, item.accepted = item.notice, True
        work = partial(notices.record, notice=notice, accepted=self.destination.serves(notice))
        try:
            first = drive(self._writer.commit(notice.thread, work))
        except Exception as error:
            logger.error("notice %s was sent, but is not recorded: %s", notice.id, describe(error))
            return self._put_off(item)
        self._items.pop(notice.id, None)
        if first:
            self._standby = 0.0
        else:
            self._stand_by()

    def _stand_by(self) -> None:
        self._standby = STANDBY_SECONDS * random.uniform(1, 2)

    def _not_accepted(self, item: _Item, why: str) -> None:
        logger.warning("notice %s did not reach %s: %s", item.notice.id, self.destination, why)
        self._put_off(item)
        # A few failures may be the fault of their notices, and must not delay the others.
        self._failures += 1
        self._paused_until = time.monotonic() + _delay(self._failures - 2, LONGEST_PAUSE)

    def _put_off(self, item: _Item) -> None:
        item.failures += 1
        item.not_before = time.monotonic() + _delay(item.failures, LONGEST_DELAY)
        if self._items.pop(item.notice.id, None):
            self._items[item.notice.id] = item  # To the back of the queue.


def _delay(failures: int, longest: int) -> float:
    """None after one failure. Then a second, which doubles."""
    return 0 if failures < 2 else min(1 << min(failures - 2, 20), longest)


def _why(error: BaseException) -> str:
    """Not the text of another's error, which may quote a URL with a token in it."""
    if isinstance(error, senders.NotAccepted):
        return str(error)
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}"
