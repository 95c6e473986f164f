"""LangGraph's own conformance suite, with every capability that the stock class has."""

import asyncio

import pytest
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.conformance import checkpointer_test, validate

from tests.support.backend import saver_class

BASE = {"put", "put_writes", "get_tuple", "list", "delete_thread"}
OPTIONAL = {"delete_for_runs", "copy_thread", "prune"}


def stock_capabilities(kind):
    [stock, *_] = [
        cls for cls in saver_class(kind).__mro__ if cls.__module__.startswith("langgraph.")
    ]
    methods = {name: f"a{name}" if kind.startswith("async") else name for name in OPTIONAL}
    return BASE | {name for name in OPTIONAL if methods[name] in vars(stock)}


def as_async(saver, capabilities):
    """The suite calls only the async methods; these call a sync saver's."""

    def twin(name):
        async def call(self, *args, **options):
            return getattr(saver, name)(*args, **options)

        return call

    async def alist(self, *args, **options):
        for item in list(saver.list(*args, **options)):
            yield item

    methods = {f"a{name}": twin(name) for name in capabilities} | {"alist": alist}
    return type("Adapter", (BaseCheckpointSaver,), methods)()


@pytest.mark.parametrize("history", [None, "log"])
def test_the_saver_conforms_and_its_log_verifies(backend):
    expected = stock_capabilities(backend.kind)
    assert ("prune" in expected) == backend.is_postgres

    @checkpointer_test(name=backend.kind)
    async def factory():
        yield backend.saver if backend.is_async else as_async(backend.saver, expected)

    report = (backend.wait if backend.is_async else asyncio.run)(validate(factory))
    assert [failure for result in report.results.values() for failure in result.failures] == []
    assert {name for name, result in report.results.items() if result.tests_passed} == expected
    checked = backend.ledger.verify()
    assert checked.ok, checked.problems
