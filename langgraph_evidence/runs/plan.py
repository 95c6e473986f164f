"""Logic that waits, written once. A plan yields steps; `drive` and `adrive` carry them out."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeAlias, TypeVar

T = TypeVar("T")


class Wait(NamedTuple):
    """One thing to do, in its sync and its async form."""

    now: Callable[[], Any]
    later: Callable[[], Awaitable[Any]]

    @classmethod
    def of(cls, call: Callable[[], Any]) -> Wait:
        """For a call that is sync under `drive`, and returns an awaitable under `adrive`."""
        return cls(call, call)

    @classmethod
    def method(cls, owner: object, name: str, /, *args: Any, **options: Any) -> Wait:
        """For a method whose async twin has an `a` before its name."""
        return cls(
            lambda: getattr(owner, name)(*args, **options),
            lambda: getattr(owner, f"a{name}")(*args, **options),
        )


Plan: TypeAlias = Generator[Wait, Any, T]


def sleep(seconds: float) -> Wait:
    return Wait(lambda: time.sleep(seconds), lambda: asyncio.sleep(seconds))


@contextmanager
def setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        with suppress(ValueError):  # The collector closes an abandoned plan in another context.
            variable.reset(token)


def drive(plan: Plan[T]) -> T:
    try:
        step = next(plan)
        while True:
            try:
                answer = step.now()
            except BaseException as error:
                step = plan.throw(error)
            else:
                step = plan.send(answer)
    except StopIteration as stop:
        result: T = stop.value
        return result


async def adrive(plan: Plan[T]) -> T:
    try:
        step = next(plan)
        while True:
            try:
                answer = await step.later()
            except BaseException as error:
                step = plan.throw(error)
            else:
                step = plan.send(answer)
    except StopIteration as stop:
        result: T = stop.value
        return result
