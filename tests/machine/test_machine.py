"""Whatever people, policies and crashes do to a thread, the gate does what its model says."""

import pytest

from tests.machine.play import play
from tests.machine.world import Site

REACHED = ["paid on signatures", "paid on two signatures", "reject", "held", "in doubt"]
REACHED += ["receipts refused", "exports checked", "cancelled", "expired"]
REACHED += ["paid as corrected", "stale receipts", "paid under a limit", "over a limit"]
REACHED += ["paid by observe", "paid by a newer rule", "enrolments", "revocations"]
ON_POSTGRES = ["paid on signatures", "receipts refused", "paid under a limit", "corrections"]


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_the_gate_follows_its_model(request, caplog, tmp_path, database):
    caplog.set_level(
        "CRITICAL", "langgraph_evidence"
    )  # Refusals by the thousand would bury a fault.
    server = request.getfixturevalue("postgres_server") if database == "postgres" else None
    savers = [database, f"async-{database}"]
    # The gate's logic is the same on both, and a step on Postgres costs more.
    steps, reached = (40, ON_POSTGRES) if server else (120, REACHED)
    # Short games reach as much, and each move costs more as its thread grows.
    longer = 3 if request.config.getoption("--all-modes") else 1
    wanted = [*reached, *(f"examples on {saver}" for saver in savers)]
    counts = play(
        Site(tmp_path, server),
        savers,
        steps * longer,
        database,
        wanted,
        examples=5,
        moves=12 * longer,
    )
    missed = [what for what in wanted if not counts[what]]
    assert not missed, counts
