"""Every kind of row in one line of words, for a reader who has never heard of a superstep.

A line is plain text with nothing invisible in it. Whoever puts it into HTML still escapes it.
"""

from __future__ import annotations

from collections.abc import Callable

from langgraph_evidence.approval.show import count, listed, visible
from langgraph_evidence.history.events import SHORT, Event, event, is_reference
from langgraph_evidence.history.prices import is_counted
from langgraph_evidence.record import channels
from langgraph_evidence.record.canonical import Json
from langgraph_evidence.record.decode import Legible
from langgraph_evidence.record.rows import Row
from langgraph_evidence.render.blocks import roles_of
from langgraph_evidence.render.statuses import TROUBLES, VERDICTS


def say(row: Row, values: Legible | None = None, credit: Row | None = None) -> str:
    """A row in words. Without `values`, actors, reasons and errors read `[not loaded]`.

    For a write that no step made, `credit` is the row that says who made it.
    """
    item = event(row, values, SHORT)
    if credit is not None:
        item["actor"] = event(credit, values, SHORT).get("actor")
        item |= {"by_hand": True} if credit.kind == "checkpoint" else {}
    return sentence(item)


def sentence(item: Event) -> str:
    """An event in words. A kind of row from a later release is named, and not left out."""
    words = _KINDS.get(item["kind"])
    try:
        return visible(words(item) if words else f"A row of the kind {item['kind']}.")
    except (KeyError, TypeError, ValueError, AttributeError):
        return visible(f"A damaged row of the kind {item['kind']}; run verify.")


def _text(item: Event, key: str, form: str = "{}") -> str:
    """A field put into `form`, or nothing if the row lacks that field."""
    value: Json = item.get(key)
    return "" if value is None else form.format("[not loaded]" if is_reference(value) else value)


def _reason(item: Event) -> str:
    return _text(item, "reason", ' Reason: "{}"')


def _actor(item: Event) -> str:
    return _text(item, "actor", " (actor: {})")


def _request(item: Event) -> str:
    return f"request {item['request'][:8]}"


def _node(item: Event) -> str:
    return _text(item, "node", "Step {}") or "A step"


def _within(item: Event) -> str:
    names = channels.nodes_in(ns) if (ns := item.get("ns")) else []
    return f" inside {' > '.join(names)}" if names else ""


def _run(item: Event) -> str:
    given = {"input": "started on new input", "none": "went on from a saved state"}
    how = given.get(item["given"], "was resumed with an edit" if "edits" in item else "was resumed")
    off = " Model and tool calls were not captured." if item.get("capture") is False else ""
    last = " Only its last state is saved." if item.get("durability") == "exit" else ""
    how += " with an unsigned answer" if "unsigned" in item else ""
    return f"The graph {how}{_actor(item)}.{off}{last}{_reason(item)}"


def _end(item: Event) -> str:
    ended = {"refused": "was refused", "stopped": "was stopped by its caller"}
    return f"The run {ended.get(item['ended'], item['ended'])}{_text(item, 'error', ': {}') or '.'}"


def _adopted(item: Event) -> str:
    if "altered" in item:
        return "The state that was loaded is not what the log has. Who changed it is not recorded."
    if "trimmed" in item:
        return (
            "An old state was loaded without the results that had followed it, as they were gone."
        )
    return "The log took this thread over. What happened before is not recorded."


def _checkpoint(item: Event) -> str:
    source, by = item.get("source"), _text(item, "actor", " by {}")
    if "adopted" in item:
        what = "State from before the log was taken over"
    elif source == "update":
        what = "An earlier state" if "fork" in item else "State"
        what += f" was edited{by or ' by an unnamed caller'}, and saved"
    else:
        saved = {"input": "The input was saved", "fork": "An earlier state was copied"}
        what = saved.get(str(source), "State was saved") + by
    upcoming = f" Next: {listed(item['next'])}." if "next" in item else ""
    gap = f" {count(item['unsaved'], 'step')} before it went unsaved." if "unsaved" in item else ""
    return f"{what}{_within(item)} as {item['checkpoint']}.{upcoming}{gap}{_reason(item)}"


def _write(item: Event) -> str:
    written = dict.fromkeys(name for _, name in item["writes"] if not channels.is_routing(name))
    names = [name for name in written if not channels.is_internal(name)]
    what = f"set {listed(names)}" if names else "changed no state"
    what = "returned a value" if not names and channels.RETURN in written else what
    answered = ", after an unsigned answer" if "unsigned" in item else ""
    if "by_hand" in item:
        editor = _text(item, "actor") or "An unnamed caller"
        return f"{editor} {what}{_within(item)} by hand."
    who = "The input" if item.get("node") == channels.START else _node(item)
    who = who if "node" in item or "path" in item else "The caller"
    return f"{who}{_within(item)} {what}{answered}{_actor(item)}."


def _answer(item: Event) -> str:
    if "unsigned" in item:
        return f"{_node(item)}{_within(item)} got an unsigned answer."
    return "The caller sent an answer."


def _model(item: Event) -> str:
    who = f"Model {item.get('model') or '(unnamed)'}{_text(item, 'node', ' in step {}')}"
    if "unfinished" in item:
        return f"{who} had not replied when the run ended."
    if "error" in item:
        return f"{who} failed: {_text(item, 'error')}"
    calls = f" with {count(len(item['tool_calls']), 'tool call')}" if item.get("tool_calls") else ""
    usage = "from a cache" if "cached" in item else tokens(item.get("usage"))
    return f"{who} replied{calls} ({usage})."


def tokens(usage: Json) -> str:
    if not is_counted(usage):
        return "token usage not recorded"
    return f"{count(usage['input_tokens'], 'token')} in, {usage['output_tokens']:,} out"


def _attempt(item: Event) -> str:
    return f" (attempt {item['attempt']})" if item.get("attempt", 1) > 1 else ""


def _tool(item: Event) -> str:
    ended = "returned an error." if item.get("status") == "error" else "returned."
    ended = f"failed: {_text(item, 'error')}" if "error" in item else ended
    ended = "had not returned when the run ended." if "unfinished" in item else ended
    return f"Tool {item.get('name') or '(unnamed)'}{_attempt(item)} {ended}"


def _opened(item: Event) -> str:
    rule = item["header"]["rule"]
    roles = roles_of(rule)
    does = {
        "act": "allows it",
        "review": f"allows it, for review by {roles}",
        "halt": f"holds it for {count(rule['quorum'], 'signature')} from {roles}",
        "deny": "denies it",
    }
    why, band = rule["why"], rule.get("observed", rule["band"])
    ruling = f"denied, as {why}" if why else f"rule {rule['name']} {does[band]}"
    ruling += ", but observe lets it through" * ("observed" in rule)
    return f"Request {item['request'][:8]} for {item['header']['name']}: {ruling}."


def _receipt(item: Event) -> str:
    verdict = item["statement"]["verdict"].replace("_", " ")
    did = "corrected and signed" if "fields" in item else "signed"
    return f"{item['approver']} {did} {_request(item)}: {verdict}.{_reason(item)}"


def _refused(item: Event) -> str:
    about = f" at {_request(item)}" if "request" in item else ""
    what = f"An attempt{about} was refused"
    what = f"The thread did not go on{about}" if item["code"] in TROUBLES else what
    return f"{what} ({item['code']}): {_text(item, 'message')}"


def _result(item: Event) -> str:
    ended = f"failed: {_text(item, 'error')}" if "error" in item else "returned."
    return f"The action of {_request(item)}{_attempt(item)} {ended}"


def _outcome(item: Event) -> str:
    ended = f"{item['ended']}{_text(item, 'error', ': {}') or '.'}"
    return f"{_node(item)}, which met {_request(item)}{_attempt(item)}, {ended}"


def _erased(item: Event) -> str:
    scopes = {"thread": "All the thread's content", "personal": "Personal data", "text": "A text"}
    what = scopes.get(item.get("scope", ""), "Content")
    damage = " The thread did not verify before that." * ("unverified" in item)
    size = count(len(item["values"]), "value")
    return f"{what} was erased ({size}){_actor(item)}.{damage}{_reason(item)}"


_KINDS: dict[str, Callable[[Event], str]] = {
    "run": _run,
    "end": _end,
    "checkpoint": _checkpoint,
    "write": _write,
    "error": lambda item: f"{_node(item)}{_within(item)} failed.",
    "pause": lambda item: f"{_node(item)}{_within(item)} paused for an answer.",
    "answer": _answer,
    "adopted": _adopted,
    "deleted": lambda _: "The thread was deleted from the application's tables. Its rows stay.",
    "pruned": lambda item: (
        f"Old states were pruned, leaving {len(item['kept'])}. The record stays."
    ),
    "model": _model,
    "tool": _tool,
    "request": _opened,
    "receipt": _receipt,
    "decision": lambda item: (
        f"Request {item['request'][:8]} was {VERDICTS[item['verdict']]} "
        f"by {listed(item['approvers'])}."
    ),
    "reopened": lambda item: (
        f"The decision on {_request(item)} no longer counts ({item['code']}): "
        f"{_text(item, 'message')}"
    ),
    "refused": _refused,
    "cancelled": lambda item: (
        f"Request {item['request'][:8]} was cancelled, with no signature"
        f"{_actor(item)}.{_reason(item)}"
    ),
    "notified": lambda item: (
        ("The destination for all roles" if item["role"] == "*" else f"Role {item['role']}")
        + f" was told of {_request(item)} ({item['type']}), through {item['destination']}."
    ),
    "pass": lambda item: f"The gate let {_request(item)} through{_attempt(item)}.",
    "stopped": lambda item: f"The gate stopped {_request(item)}: {VERDICTS[item['verdict']]}.",
    "result": _result,
    "outcome": _outcome,
    "replaced": lambda item: (
        f"Request {item['request'][:8]} was replaced by {item['by'][:8]} ({item['code']}): "
        f"{_text(item, 'message')}"
    ),
    "withdrawn": lambda item: f"Request {item['request'][:8]} was withdrawn: {item['why']}.",
    "carried": lambda item: f"The state was edited, and {_request(item)} was carried over.",
    "bound": lambda item: f"{_node(item)} took up {_request(item)} again after the edit.",
    "erased": _erased,
    "hold": lambda item: (
        f"The thread was put on hold{_actor(item)}, which blocks erasure.{_reason(item)}"
    ),
    "archived": lambda item: (
        f"The thread was archived. Its {count(item['seq'] - 1, 'row')} from {item['first'][:10]} "
        f"to {item['last'][:10]} went to the folder with the fingerprint {item['archive']}."
    ),
    "unhold": lambda item: f"The hold on the thread was lifted{_actor(item)}.{_reason(item)}",
}
KINDS = tuple(_KINDS)
