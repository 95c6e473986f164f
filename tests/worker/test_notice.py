"""Who is told what and when, what the log keeps, and what a bad destination cannot hold up."""

import asyncio
import threading
import time

import pytest

from langgraph_evidence.record.canonical import timestamp
from langgraph_evidence.requests import notices as owed
from langgraph_evidence.worker import Worker
from langgraph_evidence.worker.notice import lookout, notices, outbox, senders
from tests.support import exports
from tests.support.backend import TIMEOUT, thread
from tests.support.cli import run
from tests.support.shop import DENYING, ESCALATING, EXPIRING, append, fail_once, request_id
from tests.support.waiting import eventually, started

both = pytest.mark.parametrize("kind", ["sqlite", "async-postgres"])
one = pytest.mark.parametrize("kind", ["sqlite"])
REMINDING = (EXPIRING[0], f'{EXPIRING[0]}\nremind = "30m"')


@pytest.fixture(autouse=True)
def _quick_polls(monkeypatch):
    monkeypatch.setattr(notices, "POLL_SECONDS", 0.02)
    monkeypatch.setattr(notices, "GRACE_SECONDS", 0.05)


class Inbox(list):
    def __call__(self, event):
        self.append(event)

    __eq__, __hash__ = object.__eq__, object.__hash__

    def take(self):
        found, self[:] = sorted(event["type"] for event in self), []
        return found


@pytest.fixture
def inbox():
    return Inbox()


@pytest.fixture
def hang():
    """A destination that answers only when the test ends, or sets `hang.over`."""

    def hang(event):
        hang.events.append(event)
        hang.over.wait(TIMEOUT)

    hang.events, hang.over = [], threading.Event()
    yield hang
    hang.over.set()


def work(shop, graph, notify, **options):
    """A new worker each time, as after a restart."""
    return shop.backend.call(Worker(graph, notify=notify, **options), "run_once")


def told(shop, name="t"):
    return [(row.type, row.role, row.destination) for row in shop.rows("notified", name)]


def keep_running(shop, worker):
    """Returns the function that stops it."""
    if shop.backend.is_async:
        done = asyncio.run_coroutine_threadsafe(worker.arun(), shop.backend.loop)
    else:
        done = started(worker.run)
    return lambda: (worker.stop(), done.result(TIMEOUT / 2))


@both
def test_roles_are_told_once_at_each_stage_and_the_record_shows_it(shop, let_pass, tmp_path):
    shop.change_policy(ESCALATING, REMINDING)
    graph, finance, support = shop.refund_graph(), Inbox(), Inbox()
    notify = {"finance": [finance], "support": [support]}
    id = request_id(payload := shop.ask(graph))
    shop.backend.invoke(graph, {"amount": 5}, thread("small"))
    work(shop, graph, notify, console_url="https://example.com/approvals/")
    assert finance[0] == {
        "id": f"{id}-waiting",
        "type": "waiting",
        "request": id,
        "name": "refund",
        "thread": "t",
        "roles": ["finance"],
        "url": f"https://example.com/approvals/requests/{id}",
    }

    def news():
        work(shop, graph, notify)
        return finance.take(), support.take()

    assert news() == (["waiting"], [])
    let_pass(minutes=31)
    assert news() == (["reminder"], [])
    let_pass(minutes=61)
    assert news() == (["escalated"], ["escalated"])
    shop.ledger.submit(shop.sign(payload))
    assert (news(), shop.paid) == ((["decided"], ["decided"]), [5, 400])
    rows = len(list(shop.ledger.rows()))
    assert (news(), len(list(shop.ledger.rows()))) == (([], []), rows)

    shown = shop.ledger.explain(id)["could_stop"]["told"]
    assert [(item["type"], item["role"]) for item in shown] == [each[:2] for each in told(shop)]
    assert [item["time"] for item in shown] == [row.time for row in shop.rows("notified")]
    assert (len(shown), told(shop)[0]) == (6, ("waiting", "finance", "function Inbox"))
    assert "Role support was told" in run("explain", id, "--db", shop.backend.db).out
    shop.ledger.export(tmp_path / "export")
    assert exports.problems(tmp_path / "export") == []


@one
def test_a_destination_of_two_roles_gets_one_message_and_a_later_one_catches_up(shop, inbox):
    shop.ask(graph := shop.refund_graph())
    work(shop, graph, {"finance": [inbox], "*": [inbox]})
    work(shop, graph, {"finance": [inbox, later := Inbox()], "*": [inbox]})
    assert (inbox.take(), later.take()) == (["waiting"], ["waiting"])
    assert [each[1:] for each in told(shop)] == [
        ("*", "function Inbox"),
        ("finance", "function Inbox"),
        ("finance", "function Inbox 2"),
    ]


@one
def test_a_worker_follows_the_clock_and_todays_reminder(shop, inbox, let_pass):
    shop.ask(graph := shop.refund_graph())
    (worker := Worker(graph, notify={"*": [inbox]})).run_once()
    shop.change_policy(REMINDING)
    worker.run_once()
    assert inbox.take() == ["waiting"]
    let_pass(minutes=31)
    worker.run_once()
    assert inbox.take() == ["reminder"]


@one
@pytest.mark.parametrize(
    ("rule", "signed", "expected"),
    [
        (DENYING, False, ["expired"]),
        (EXPIRING, False, ["expired", "waiting"]),
        (EXPIRING, True, ["decided", "expired", "waiting"]),
    ],
)
def test_an_expiry_is_told(shop, inbox, let_pass, rule, signed, expected):
    shop.change_policy(rule)
    payload = shop.ask(graph := shop.refund_graph())
    if signed:
        shop.ledger.submit(shop.sign(payload))
    let_pass(hours=2)
    work(shop, graph, {"finance": [inbox]})
    assert inbox.take() == expected


@one
def test_a_request_that_ended_in_time_is_not_said_to_expire(shop, inbox, let_pass):
    shop.change_policy(EXPIRING)
    shop.approve(graph := shop.refund_graph(), shop.ask(graph))
    shop.ledger.cancel(request_id(shop.ask(graph, config=thread("b"))), actor="a", reason="b")
    let_pass(hours=2)
    work(shop, graph, {"finance": [inbox]})
    assert inbox.take() == ["decided", "decided"]


@one
def test_a_first_start_announces_what_still_waits_and_no_old_news(shop, inbox, let_pass):
    shop.approve(graph := shop.refund_graph(), shop.ask(graph))
    shop.ask(graph, config=thread("waits"))
    review = shop.refund_graph(name="notify")
    shop.backend.invoke(review, {"amount": 1}, thread("old review"))
    let_pass(hours=25)
    shop.backend.invoke(review, {"amount": 1}, thread("review"))
    work(shop, graph, {"*": [inbox]})
    assert sorted((e["thread"], e["type"]) for e in inbox) == [
        ("review", "waiting"),
        ("waits", "waiting"),
    ]


@both
def test_trouble_is_told_without_the_errors_text(shop, inbox):
    def no_options(payload):
        raise LookupError("no account for maria")

    shop.ledger.submit(shop.sign(shop.ask(graph := shop.refund_graph())))
    for _ in range(2):
        work(shop, graph, {"finance": [inbox]}, options_for=no_options)
    assert "maria" in shop.ledger.attention()[0]["message"]
    assert [e["why"] for e in inbox if e["type"] == "attention"] == ["failing"]
    assert "maria" not in str(inbox)


@one
def test_a_running_worker_tells_of_trouble_that_changes_no_status(shop, inbox, monkeypatch):
    monkeypatch.setattr(lookout, "SWEEP_SECONDS", 0.05)
    payload = shop.ask(graph := shop.refund_graph())
    worker = Worker(graph, notify={"*": [inbox]}, options_for=lambda payload: 1 / 0)
    stop = keep_running(shop, worker)
    try:
        eventually(lambda: inbox)
        shop.ledger.submit(shop.sign(payload))
        eventually(lambda: len(inbox) == 3)
    finally:
        stop()
    assert inbox.take() == ["attention", "decided", "waiting"]


@one
def test_an_action_in_doubt_is_told_although_the_worker_asks_again_at_once(shop, inbox, let_pass):
    payload = shop.ask(graph := shop.refund_graph(fail_once()))
    worker = Worker(graph, notify={"finance": [inbox]})
    with pytest.raises(ConnectionError):
        shop.approve(graph, payload)
    let_pass(hours=25)
    worker.run_once()
    assert shop.ledger.attention() == []
    assert [e["why"] for e in inbox if "why" in e] == ["in_doubt"]
    assert inbox.take() == ["attention", "waiting"]


@one
def test_a_refused_notice_keeps_its_id_backs_off_and_blocks_no_other(shop, caplog):
    graph, tries = shop.refund_graph(), []

    def picky(event):
        tries.append(event)
        if event["thread"] == "t":
            raise OSError("https://example.com/hunter2")

    shop.ask(graph)
    worker = Worker(graph, notify={"*": [picky]})
    worker.run_once(), worker.run_once()
    [item] = worker._notices._outboxes[0]._items.values()
    assert item.not_before > item.tried + 1
    item.not_before += TIMEOUT  # However slow this machine is.
    shop.ask(graph, config=thread("other"))
    worker.run_once()
    assert ([e["thread"] for e in tries], told(shop)) == (["t", "t", "other"], [])
    assert "OSError at test_notice.py" in caplog.text
    assert "hunter2" not in caplog.text
    work(shop, graph, {"*": [lambda event: False]})
    assert told(shop) == []
    work(shop, graph, {"*": [tries.append]})
    assert [e for e in tries if e["thread"] == "t"] == [tries[0]] * 3


@one
def test_the_delay_of_a_refused_notice_grows(shop):
    shop.ask(graph := shop.refund_graph())
    (worker := Worker(graph, notify={"*": [lambda event: False]})).run_once()
    [item] = worker._notices._outboxes[0]._items.values()
    for least in (1, 2, 4):
        item.not_before = item.tried
        worker.run_once()
        assert item.not_before - item.tried >= least


@one
def test_a_destination_that_is_down_is_not_tried_with_every_notice(shop, monkeypatch):
    monkeypatch.setattr(outbox, "_delay", lambda failures, _: TIMEOUT * (failures > 1))
    graph, tries = shop.refund_graph(), []
    for name in "abcdef":
        shop.ask(graph, config=thread(name))
    work(shop, graph, {"*": [lambda event: tries.append(event) or False]})
    assert len(tries) == 4


@one
def test_a_notice_that_is_no_longer_true_is_not_sent_late(shop, inbox):
    payload, fail = shop.ask(graph := shop.refund_graph()), fail_once()
    (worker := Worker(graph, notify={"*": [lambda event: fail() or inbox(event)]})).run_once()
    shop.approve(graph, payload)
    worker.run_once()
    assert inbox.take() == ["decided"]


@one
def test_a_row_that_could_not_be_written_is_written_later(shop, inbox, monkeypatch, caplog):
    record, fail = owed.record, fail_once()
    monkeypatch.setattr(owed, "record", lambda *args, **named: fail() or record(*args, **named))
    shop.ask(graph := shop.refund_graph())
    (worker := Worker(graph, notify={"*": [inbox]})).run_once()
    assert (told(shop), "is not recorded" in caplog.text) == ([], True)
    worker.run_once()
    assert (len(told(shop)), inbox.take()) == (1, ["waiting"])


@both
def test_a_hanging_destination_holds_up_nothing(shop, inbox, hang, monkeypatch):
    monkeypatch.setattr(senders, "SECONDS", TIMEOUT)
    monkeypatch.setattr(lookout, "SWEEP_SECONDS", TIMEOUT * 2)
    graph = shop.refund_graph()
    stop = keep_running(shop, Worker(graph, notify={"finance": [hang, inbox]}))
    try:
        payload = shop.ask(graph)
        eventually(lambda: hang.events and inbox)
        shop.ledger.submit(shop.sign(payload))
        eventually(lambda: shop.paid and len(told(shop)) == 2)
    finally:
        stop()
    assert (inbox.take(), len(hang.events)) == (["decided", "waiting"], 1)
    assert {each[2] for each in told(shop)} == {"function Inbox"}


@one
def test_a_destination_whose_calls_never_returned_is_tried_again(shop, hang, monkeypatch, caplog):
    monkeypatch.setattr(senders, "SECONDS", 0.05)
    monkeypatch.setattr(outbox, "_delay", lambda *_: 0)
    notify = {"*": [lambda event: len(hang.events) >= 4 or hang(event)]}
    shop.ask(graph := shop.refund_graph())
    worker = Worker(graph, notify=notify)
    eventually(lambda: worker.run_once() or caplog.text.count("gave no answer") >= 4)
    assert (worker.run_once(), told(shop)) == ({}, [])
    monkeypatch.setattr(outbox, "PROBE_SECONDS", 0)
    eventually(lambda: worker.run_once() or told(shop))


@one
def test_run_once_gives_up_on_a_hanging_destination_and_records_a_late_answer(
    shop, hang, monkeypatch
):
    monkeypatch.setattr(notices, "ONCE_SECONDS", 0.1)
    shop.ask(graph := shop.refund_graph())
    (worker := Worker(graph, notify={"*": [hang]})).run_once()
    assert told(shop) == []
    hang.over.set()
    eventually(lambda: worker.run_once() or told(shop))
    assert len(hang.events) == 1


@both
def test_an_async_function_is_awaited_on_the_workers_loop(shop, backend):
    loops = []

    async def page(event):
        await asyncio.sleep(0)
        loops.append(asyncio.get_running_loop())

    shop.ask(graph := shop.refund_graph())
    work(shop, graph, {"*": [page]})
    assert (len(loops), told(shop)) == (1, [("waiting", "*", "function page")])
    assert not backend.is_async or loops == [backend.loop]


@one
def test_of_workers_that_sent_the_same_notice_all_but_one_stand_by(shop, backend):
    sent, together = [], threading.Barrier(3, timeout=TIMEOUT)

    def slow(event):
        sent.append(event["thread"])
        together.wait() if event["thread"] == "t" else time.sleep(0.2)

    graphs = [shop.refund_graph(saver=backend.open(backend.policy)) for _ in range(3)]
    workers = [Worker(graph, notify={"*": [slow]}) for graph in graphs]
    shop.ask(graphs[0])
    for done in [started(worker.run_once) for worker in workers]:
        done.result(TIMEOUT)
    assert len(told(shop)) == 1
    stops = [keep_running(shop, worker) for worker in workers]
    try:
        shop.ask(graphs[0], config=thread("next"))
        eventually(lambda: told(shop, "next"))
    finally:
        for stop in stops:
            stop()
    assert sent == ["t", "t", "t", "next"]


@one
def test_a_notice_is_no_activity_for_an_erasure_by_age(shop, inbox):
    shop.approve(graph := shop.refund_graph(), shop.ask(graph))
    before = timestamp()
    work(shop, graph, {"*": [inbox]})
    assert told(shop)
    assert [each.thread for each in shop.ledger.erase(before=before, reason="Old.").threads] == [
        "t"
    ]


@both
def test_a_wholly_erased_thread_gets_no_notice_and_no_row(shop, inbox):
    shop.approve(graph := shop.refund_graph(), shop.ask(graph))
    erasures = []

    def erase(event):
        erasures.append(shop.ledger.erase(thread="t", reason="Asked for.").ok)

    work(shop, graph, {"*": [erase]})
    work(shop, graph, {"*": [inbox]})
    assert (erasures, told(shop), inbox.take()) == ([True], [], [])


@one
def test_a_damaged_request_hides_no_other(damaged_shop, inbox, caplog):
    shop = damaged_shop
    id = request_id(shop.ask(graph := shop.refund_graph()))
    shop.ask(graph, config=thread("sound"))
    append(shop, id, "request", header=shop.rows("request")[0].header)
    work(shop, graph, {"*": [inbox]})
    assert [event["thread"] for event in inbox] == ["sound"]
    assert f"nobody can be told about request {id}" in caplog.text
