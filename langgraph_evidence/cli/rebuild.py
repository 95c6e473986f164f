"""`rebuild`."""

from langgraph_evidence.cli import prompt
from langgraph_evidence.cli.options import AnyThread, AsJson, Db, Yes, check_thread, open_ledger
from langgraph_evidence.cli.report import conclude


def command(
    thread: AnyThread = None, db: Db = None, yes: Yes = False, as_json: AsJson = False
) -> None:
    """Restore LangGraph's own tables from the log alone.

    A thread whose log is broken is left alone, and so is what was saved before recording began.
    """
    ledger = open_ledger(db)
    check_thread(ledger, thread)
    which = "every thread" if thread is None else f"thread {thread!r}"
    prompt.confirm(f"Replace the checkpoints of {which} with those in the log?", yes)
    conclude(ledger.rebuild(thread), as_json, "Rebuilt", ("thread", "checkpoint"))
