"""Every route of the console, as a person who may not see one of two tenants.

One console has a copy of the log from before that tenant came, and another has the whole log.
Whatever the person asks, both must give the same answer, to the byte.
"""

import re
import time
from datetime import datetime
from types import SimpleNamespace

import pytest

from langgraph_evidence import Policy
from langgraph_evidence.console import create_app
from langgraph_evidence.record import canonical
from tests.support.backend import thread
from tests.support.office import State, client_of

HIDDEN = "globex"
OPEN = {
    "GET /enrol",
    "POST /enrol",
    "GET /sign-in/company",
    "GET /sign-in/callback",
    "POST /sign-in/challenge",
    "POST /sign-in",
    "POST /sign-out",
    "MOUNT /static",
}
"""These show nothing of a tenant, even to its own people."""


def routes(router):
    for route in router.routes:
        if included := getattr(route, "original_router", None):  # Newer FastAPI nests them.
            yield from routes(included)
        else:
            yield from ((f"{m} {route.path}", route) for m in getattr(route, "methods", ["MOUNT"]))


def fill(office, tenant, more=0):
    """A request in each state that a page tells apart. Returns them by their threads' endings."""

    async def act(state):
        if await office.backend.gate(state["action"], name=state["name"]) and state.get("status"):
            raise RuntimeError(f"{tenant}'s bank is down")

    saver = office.backend.open(Policy.from_file(office.policy_file), scope=("tenant",))
    graph = office.backend.chain(State, act, saver=saver)

    def ask(on, amount=400, name="refund", **state):
        given = {"name": name, "action": {"amount": amount, "order": f"{tenant}-order"}, **state}
        office.backend.invoke(graph, given, thread(f"{tenant}-{on}", tenant=tenant))
        return next(iter(saver.ledger.pending(f"{tenant}-{on}")), None)

    def sign(payload, passkey=office.deputy, **options):
        office.ledger.submit(passkey.sign(payload, reason=f"{tenant} says so.", **options))

    def go_on(on):
        office.backend.invoke(graph, None, thread(f"{tenant}-{on}", tenant=tenant))

    asked = {on: ask(on) for on in ("waits", "paid", "rejected", "decided", "edited")}
    asked |= {"half": ask("half", 20_000), "review": ask("review", name="notify")}
    asked["failed"] = ask("failed", status="fails")
    ask("small", 20), ask("denied", name=f"{tenant}_action")
    for on in ("paid", "decided", "half", "failed"):
        sign(asked[on])
    sign(asked["rejected"], verdict="reject")
    go_on("paid"), go_on("rejected")
    with pytest.raises(RuntimeError):
        go_on("failed")
    office.backend.update_state(graph, thread(f"{tenant}-edited"), {"action": {"amount": 1}})
    for number in range(more):
        ask(f"more-{number}")
    return asked


def probes(office, ours, theirs):
    """By route: the addresses to get, or the bodies to post. A new route must be added here."""
    ids = [payload["request"]["id"] for payload in (*ours.values(), *theirs.values())]
    threads = [payload["request"]["thread"] for payload in (*ours.values(), *theirs.values())]
    lists = ["", f"after={ids[-1]}", f"after={ids[-1][:6]}", f"after={threads[-1]}"]
    searches = [f"q={HIDDEN}", "q=order", "q=Finance+deputy", f"q={ids[-1]}", "where=amount>1"]
    receipts = [office.lead.sign(payload) for payload in theirs.values()]
    receipts.append(office.support.sign(theirs["waits"]))
    by_route = {
        "GET /": [*lists, "show=all", f"search={HIDDEN}", f"scope=tenant%3D{HIDDEN}"],
        "GET /decisions": lists + searches,
        "GET /decisions.csv": lists + searches,
        "GET /decisions/rates": [""],
        "GET /threads": [*lists, f"q={HIDDEN}"],
        "GET /grid": lists,
        "GET /thread": [
            *(f"id={each}" for each in (*threads, HIDDEN, f"{HIDDEN}-w", f"{HIDDEN}-small")),
            *(f"id={HIDDEN}-paid&at={row}" for row in (1, 5, 9999)),
        ],
        "GET /enrol": [""],
        "GET /sign-in/company": [f"next=/requests/{ids[-1]}"],
        "GET /sign-in/callback": ["state=a&code=b"],
    }
    gets = {key: [f"{key[4:]}?{query}" for query in each] for key, each in by_route.items()}
    return gets | {
        "GET /requests/{id}": [f"/requests/{id}" for id in (*ids, *"0123456789abcdef")],
        "POST /receipts": receipts,
        "POST /enrol": [{}],
        "POST /sign-in/challenge": [{}],
        "POST /sign-in": [{}],
        "POST /sign-out": [{}],
        "MOUNT /static": ["/static/console.js"],
    }


def stop_the_clock(monkeypatch):
    """Pages say how long ago something was, and their stamps change every minute."""
    now = time.time()

    class Stopped(datetime):
        @classmethod
        def now(cls, tz=None):
            return datetime.fromtimestamp(now, tz)

    monkeypatch.setattr(canonical, "datetime", Stopped)
    monkeypatch.setattr(time, "time", lambda: now)


def test_no_route_has_a_trace_of_a_hidden_tenant(office, tmp_path, monkeypatch):
    ours = fill(office, "acme")
    office.backend.sql(f"VACUUM INTO '{tmp_path / 'before.db'}'")
    theirs = fill(office, HIDDEN, more=20)  # More than a page.
    stop_the_clock(monkeypatch)

    def console(db, *tenants):
        options = {"can_see": lambda person, scope: scope.get("tenant") in tenants}
        return client_of(db, office.policy_file, authenticate=lambda _: "finance-lead", **options)

    def ask(client, route, probe):
        method, path = route.split()
        answer = client.post(path, json=probe) if method == "POST" else client.get(probe)
        return SimpleNamespace(status=answer.status_code, text=answer.text, **answer.headers)

    before, whole = console(tmp_path / "before.db", "acme"), console(office.backend.db, "acme")
    declared = dict(routes(create_app(office.backend.db, office.policy_file).app))
    asked = probes(office, ours, theirs)
    assert asked.keys() == declared.keys()
    for route, known in declared.items():
        parameters = known.dependant.query_params if route not in OPEN else ()
        # Each parameter that a route declares is tried too, so a new one is covered at once.
        asked[route] += [
            f"{route[4:]}?{each.alias}={HIDDEN}" for each in parameters if "{" not in route
        ]

    rows, leaks, answers = len(list(office.ledger.rows())), [], {}
    with before, whole:
        for route, each in asked.items():
            answers[route] = [ask(whole, route, probe) for probe in each]
            for probe, answer in zip(each, answers[route], strict=True):
                assert answer.status < 500, probe
                if answer != ask(before, route, probe):
                    leaks.append(probe if isinstance(probe, str) else route)
                elif HIDDEN not in str(probe) and route.startswith("GET"):
                    assert not re.search(HIDDEN, answer.text), probe
    assert (leaks, len(list(office.ledger.rows()))) == ([], rows)

    # The probes do reach the tenant: someone who may see it gets another answer from each route.
    with console(office.backend.db, "acme", HIDDEN) as insider:
        for route in sorted(asked.keys() - OPEN):
            pairs = zip(asked[route], answers[route], strict=True)
            assert any(ask(insider, route, probe) != answer for probe, answer in pairs), route
