"""How quickly the console's pages answer with 100,000 decisions in the database.

    python -m tests.benchmarks.console [--postgres] [--decisions N] [--open N]

It starts `serve`, asks for each page over HTTP, and exits with 1 if the median of the inbox or of
a search is 200 ms or more. Then it serves the console with `can_see`, and has 200 people poll it.
"""

import argparse
import multiprocessing
import re
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx

from langgraph_evidence import Ledger
from langgraph_evidence.console import create_app
from tests.benchmarks.fill import fill
from tests.support import postgres
from tests.support.authenticators import Passkey
from tests.support.serving import command, in_thread

TARGET_MS, TIMES = 200, 15
PEOPLE, TENANTS, POLL_SECONDS, ROUNDS = 200, 10, 2, 10


def measure(db, policy_file):
    [newest] = Ledger.open(db).decisions(verdict="reject", limit=1)
    pages = {
        "inbox": "/",
        "inbox: a person": "/?person=finance-lead",
        "inbox: a text": "/?person=finance-lead&search=A-100",
        "inbox: a condition": "/?person=finance-lead&search=amount>4000",
        "search: newest": "/decisions",
        "search: an id": f"/decisions?search={newest['request'][:8]}",
        "search: the oldest thread": "/decisions?search=customer-0",
        "search: no match": "/decisions?search=nothing-like-this",
        "search: filters, no match": "/decisions?approver=duty-manager&verdict=reject",
        "approval rates": "/decisions/rates",
        "request": f"/requests/{newest['request']}",
        "thread": f"/thread?id={newest['thread']}",
    }
    with (
        command("serve", "--db", db, "--policy", policy_file, "--port", 0) as served,
        httpx.Client(base_url=served.url, trust_env=False, timeout=120) as client,
    ):
        return timed(client, pages)


def timed(client, pages):
    """Prints each page's times, and says whether one missed the target."""
    slow = False
    print(
        f"{'page':28}{'first':>8}{'median':>8}{'slowest':>9}  (ms, {TIMES} times after the first)"
    )
    for name, path in pages.items():
        first, *times = (milliseconds(client, path)[0] for _ in range(TIMES + 1))
        median = statistics.median(times)
        slow |= name.startswith(("inbox", "search")) and median >= TARGET_MS
        print(f"{name:28}{first:8.0f}{median:8.0f}{max(times):9.0f}")
    return slow


def milliseconds(client, path, **headers):
    start = time.perf_counter()
    answer = client.get(path, headers=headers).raise_for_status()
    return (time.perf_counter() - start) * 1000, answer


def _serve_team(db, policy_file, pipe):
    """Each person sees one tenant. It answers each message with the CPU time that it has used."""
    options = {
        "authenticate": lambda request: request.headers.get("person"),
        "can_see": lambda person, scope: scope.get("tenant") == int(person[1:]) % TENANTS,
    }
    with in_thread(lambda origin: create_app(db, policy_file, origin=origin, **options)) as url:
        pipe.send(url)
        while pipe.recv():
            pipe.send(time.process_time())


@contextmanager
def team_console(db, policy_file):
    context = multiprocessing.get_context("spawn")
    pipe, theirs = context.Pipe()
    process = context.Process(target=_serve_team, args=(db, policy_file, theirs), daemon=True)
    process.start()
    theirs.close()
    options = {"trust_env": False, "timeout": 120, "headers": {"person": "p0"}}
    with httpx.Client(base_url=pipe.recv(), **options) as client:
        yield client, lambda: pipe.send(True) or pipe.recv()
    pipe.send(False)
    process.join()


def measure_team(db, policy_file):
    team = policy_file.with_name("team.toml")
    people = (
        f'[approvers.p{number}]\nroles = ["finance"]\npasskeys = ["{Passkey().public}"]\n'
        for number in range(PEOPLE)
    )
    team.write_text("\n".join([policy_file.read_text(), *people]))
    pages = {"inbox: can_see": "/", "inbox: can_see, a text": "/?search=A-100"}
    with team_console(db, team) as (client, cpu_seconds):
        slow, stamps = timed(client, pages), {}

        def poll(number):
            person = f"p{number % PEOPLE}"
            ms, answer = milliseconds(client, "/", person=person, **stamps.get(person, {}))
            if answer.status_code == 200:
                stamps[person] = {"x-seen": re.search(r'data-live="(\w+)"', answer.text)[1]}
            return ms

        for number in range(PEOPLE):
            poll(number)
        used, start, polls = cpu_seconds(), time.perf_counter(), []
        with ThreadPoolExecutor(20) as pool:
            for number in range(PEOPLE * ROUNDS):
                time.sleep(max(start + number * POLL_SECONDS / PEOPLE - time.perf_counter(), 0))
                polls.append(pool.submit(poll, number))
        times = [each.result() for each in polls]
        used = cpu_seconds() - used
        print(
            f"{PEOPLE} people polling: median {statistics.median(times):.0f} ms, "
            f"{used / len(times) * 1000:.1f} ms of CPU a poll, "
            f"{used / (ROUNDS * POLL_SECONDS):.0%} of a core"
        )
    return slow


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--postgres", action="store_true", help="use a throwaway cluster")
    parser.add_argument("--decisions", type=int, default=100_000)
    parser.add_argument("--open", type=int, default=4000, help="half wait, half are for review")
    options = parser.parse_args()
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        db = stack.enter_context(postgres.Cluster()).url if options.postgres else home / "big.db"
        start = time.perf_counter()
        policy_file, waiting = home / "policy.toml", options.open // 2
        fill(db, policy_file, options.decisions, waiting, scope=lambda n: {"tenant": n % TENANTS})
        if options.postgres:
            postgres.execute(db, "VACUUM ANALYZE")  # As autovacuum would have by now.
        print(f"{options.decisions:,} decisions, written in {time.perf_counter() - start:.0f} s")
        return int(measure(db, policy_file) | measure_team(db, policy_file))


if __name__ == "__main__":
    sys.exit(main())
