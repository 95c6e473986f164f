"""`verify`."""

from langgraph_evidence.cli.options import AnyThread, AsJson, Db, PolicyFile, open_ledger
from langgraph_evidence.cli.report import conclude


def command(
    thread: AnyThread = None,
    db: Db = None,
    policy: PolicyFile = None,
    as_json: AsJson = False,
) -> None:
    """Check the log, its signatures and the state that it yields.

    Names the first bad row of each thread. Without --policy, the approvers' keys come from the log
    itself.
    """
    report = open_ledger(db, policy).verify(thread)
    conclude(report, as_json, "Checked", ("thread", "row", "value", "checkpoint", "signature"))
