"""An explanation in words: the five questions, and what happened. It adds no fact of its own."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from langgraph_evidence.approval.limit import Limit
from langgraph_evidence.approval.request import SECTIONS
from langgraph_evidence.approval.show import count, listed, visible
from langgraph_evidence.history.events import Event
from langgraph_evidence.history.explain import tool_name
from langgraph_evidence.history.prices import Prices, amount
from langgraph_evidence.record import times
from langgraph_evidence.record.canonical import Json
from langgraph_evidence.record.unproven import holds, like, marked, plain
from langgraph_evidence.render.blocks import (
    Block,
    Fields,
    Section,
    leaves,
    legend,
    lines,
    literal,
    roles_of,
    side_by_side,
    time_and_row,
)
from langgraph_evidence.render.rows import sentence, tokens
from langgraph_evidence.render.statuses import VERDICTS, headline, outcome_badge

_LINKS = {
    "recorded": "This model call proposed the action: its reply holds the action's tool call id.",
    "inferred": "Inferred, not recorded: the action did not come as a tool call. This is the last "
    "model reply before it since the latest input, and it may have played no part.",
    "ambiguous": "Not known: the id of the action's tool call was used more than once, and the "
    "record does not tell which model call, if any, proposed this action.",
    "capture_off": "Not recorded: capture of model calls was off.",
    "none": "No model call on record led to this action. Either the application's own code chose "
    "it, or a model was asked in a way that the log does not show.",
}
_NO_MODEL = "No model had a part. This request is about who may sign."
_SPEAKERS = {"human": "user", "ai": "model", "tool": "tool result"}
_BARRED = {True: "; barred, having asked or edited", None: "; may have been barred"}
_OF_THE_CALL = ("name", "tool_call_id")
_NOT_LISTED = ("type", "role", "content", "id", "response_metadata", "usage_metadata")


def sections(explained: Json, prices: Prices | None = None) -> list[Section]:
    """`explained` is what `Ledger.explain` returned. `prices` adds the model call's cost."""
    explained = marked(explained)
    changes = "changes_approvers" in explained
    saw = [_NO_MODEL] if changes else what_it_saw(explained["saw"], prices)
    parts: dict[str, Iterable[Block]] = {
        f"Request {explained['request']}": _summary(explained),
        "1. What did the model have in front of it?": saw,
        "2. What was chosen, and what else could have been done?": _chose(explained),
        "3. Which rule applied?": _rule(explained["rule"]),
        "4. Who could stop it, and what were they shown?": _could_stop(explained),
        "5. Did they, when and why?": _answered(explained),
        "What happened": _happened(explained),
    }
    return [Section(heading, list(blocks)) for heading, blocks in parts.items()]


def outcome_sentence(told: Json) -> str:
    """What became of an action. `told` is an explanation, or an item of `Ledger.decisions`."""
    outcome, key = told["outcome"], told["key"]
    label, _, text = outcome_badge(told)
    said = f"It is {label}." if outcome in ("in_doubt", "waiting") else f"It {label}."
    parts = [text] if label in text else [said, text]
    if key and outcome in ("failed", "in_doubt"):
        parts.append(f"Check the system that it acts on for the idempotency key {key}.")
    return visible(" ".join(filter(None, parts)))


def _summary(explained: Json) -> Iterator[Block]:
    yield headline(explained)
    yield outcome_sentence(explained)
    yield from legend(explained)
    run, askers = explained["run"] or {}, explained["could_stop"]["shown"]["asked_by"]
    items = {
        "thread": explained["thread"],
        "step": explained["node"] or "none",
        "asked": time_and_row(explained),
        "asked by": listed(askers or ["not recorded"]) if isinstance(askers, list) else askers,
        "app version": run.get("app_version", "not recorded"),
    }
    yield Fields([(name, visible(str(text))) for name, text in items.items()])


def what_it_saw(saw: Json, prices: Prices | None) -> Iterator[Block]:
    rows = f" See {_rows(saw['candidates'])}." if "candidates" in saw else ""
    yield _LINKS[saw["link"]] + rows
    if (model := saw["model"]) is None:
        return
    about = [
        *((key, visible(model.get(key, "not recorded"))) for key in ("model", "provider")),
        ("called", time_and_row(model, "started" if "started" in model else "time")),
        ("usage", tokens(model.get("usage"))),
    ]
    if prices:
        cost = prices.cost(model.get("model"), model.get("usage"))
        about.append(("cost", "unknown" if cost is None else f"{amount(cost)} {prices.currency}"))
    yield Fields(about + leaves(model["params"], "params") if model.get("params") else about)
    if model.get("lossy"):
        yield "Part of this call could not be recorded, and is marked where it stood."
    for key, title in (("system", "instructions"), ("messages", "messages"), ("tools", "tools")):
        items = model.get(key)
        if not isinstance(items, list):
            yield f"Its {title}: {'not recorded' if items is None else literal(items)}."
        elif not items:
            yield f"It was given no {title}."
        else:
            yield f"Its {title}:"
            yield Fields([_tool(item) if key == "tools" else message_field(item) for item in items])


def _rows(numbers: list[int]) -> str:
    return f"row{'s' * (len(numbers) > 1)} {listed(numbers)}"


def _tool(tool: Json) -> tuple[str, str]:
    return visible(str(like(tool, tool_name(tool)))), literal(tool)


def message_field(message: Json) -> tuple[str, str]:
    """Who speaks, and all that they say. Ids and a provider's bookkeeping are in the JSON."""
    if not (isinstance(message, dict) and "content" in message):
        return "message", lines(message)
    speaker, content = plain(message.get("role")) or plain(message.get("type")), message["content"]
    role, said = str(speaker), [lines(content)] if plain(content) else []
    rest = {key: part for key, part in message.items() if key not in _NOT_LISTED and plain(part)}
    said += [f"({visible(key)}: {literal(part)})" for key, part in rest.items()]
    return visible(_SPEAKERS.get(role) or str(like(message, role))), "\n".join(said) or str(
        like(message, "(no text)")
    )


def _chose(explained: Json) -> Iterator[Block]:
    chose, model = explained["chose"], explained["saw"]["model"]
    if "changes_approvers" in explained:
        yield "This change of approvers was asked for:"
        yield Fields(leaves(chose["action"], "action"))
        return
    if model:
        yield "The model replied:"
        yield Fields([message_field(model["reply"])])
    asked = chose.get("before_correction", chose["action"])
    yield f"The action put to the gate {visible(explained['name'])}:"
    yield Fields(leaves(asked, "action"))
    if "before_correction" in chose:
        yield "An approver corrected it. Only the corrected action can run on this request:"
        yield side_by_side(asked, chose["action"])
    if explained["could_stop"]["undisclosed"] or holds(explained["could_stop"]["shown"]):
        yield (
            "Some of this request was erased or withheld. No signature shows where such a field "
            "stood, so the action may have had more."
        )
    if (proposed := chose["proposed"]) and proposed.get("args") != asked:
        yield f"The model gave other arguments than that: {literal(proposed.get('args'))}"
    if (tools := chose["other_tools"]) is None:
        yield "Which other tools were on offer is not known."
    else:
        names = visible(listed(tools or ["none"]))
        yield f"{'Other tools' if proposed else 'Tools'} on offer: {names}."
    if chose["alternatives"]:
        yield "Alternatives that the application declared:"
        yield Fields(leaves(chose["alternatives"], "alternatives"))
    else:
        yield "The application declared no alternatives."


def _rule(rule: Json) -> Iterator[Block]:
    roles = roles_of(rule)
    does = {
        "act": "lets the action go ahead without a person",
        "review": f"lets the action go ahead, and puts it before {roles} afterwards",
        "halt": f"holds the action until it has {count(rule['quorum'], 'signature')} from {roles}",
        "deny": "denies the action",
    }
    band = rule.get("observed", rule["band"])
    yield visible(
        f"Denied: {rule['why']}." if rule["why"] else f"Rule {rule['name']} {does[band]}."
    )
    if "observed" in rule:
        yield "The policy had observe = true, so the action was let through all the same."
    items = [("applies to", visible(rule["action"]))] if rule["action"] else []
    items += leaves(rule["when"], "when") if rule["when"] else []
    if more := rule.get("escalate"):
        items.append(("escalates", f"to {roles_of(more)}, after {more['after']:,} seconds"))
    items += [("on expiry", "denies")] * (rule.get("on_expiry") == "deny")
    items += [("limit", visible(Limit(**each).terms)) for each in rule.get("limits", ())]
    items += [("editable", visible(listed(rule["editable"])))] if "editable" in rule else []
    yield Fields([*items, ("policy", rule["policy"])])
    if also := rule.get("also"):
        needs = f"{count(also['quorum'], 'signature')} from {roles_of(also)}"
        yield visible(f"The corrected action falls under rule {also['name']}, which needs {needs}.")


def _could_stop(explained: Json) -> Iterator[Block]:
    band, could_stop = explained["rule"]["band"], explained["could_stop"]
    people, shown = could_stop.get("people"), could_stop["shown"]
    if band in ("act", "deny"):
        yield "Nobody was asked: the policy decided. This is the request as it was recorded:"
    else:
        if band == "review":
            yield "Nobody could stop it beforehand."
        if people is None:
            yield "Who could sign is not known: the policy is not at hand."
        else:
            yield "These people could sign, under the policy at the time of the request:"
            yield Fields([_person(person) for person in people])
        if told := could_stop.get("told"):
            yield "A worker recorded these messages as accepted. That does not show who read them:"
            yield from _timeline(told)
        yield "This request was put before them. A signature covers it, not what a screen showed:"
    items = [item for name in SECTIONS for item in leaves(shown[name], name)]
    items += leaves(shown["scope"], "scope") if "scope" in shown else []
    expires = times.shown(shown["expires"]) if shown["expires"] else "never"
    yield Fields([*items, ("expires", expires), ("digest", explained["digest"])])
    for marker, number in could_stop["undisclosed"].items():
        yield f"It had {count(number, 'field')} whose name and content are now {visible(marker)}."


def _person(person: Json) -> tuple[str, str]:
    about = visible(f"{person['name']} ({', '.join(person['roles'])})")
    about += f", from {times.shown(person['from'])}" if "from" in person else ""
    return visible(person["id"]), about + _BARRED.get(person["barred"], "")


def _answered(explained: Json) -> Iterator[Block]:
    answered = explained["answered"]
    if not answered["signers"]:
        asked = explained["rule"]["band"] in ("halt", "review")
        yield "Nobody has signed." if asked else "No signature was needed."
    for signer in answered["signers"]:
        did = "corrected the action, and signed" if signer.get("corrected") else "signed"
        yield visible(f"{signer['name'] or 'Name not known'} ({signer['approver']}) {did}:")
        items = [
            ("verdict", signer["verdict"].replace("_", " ")),
            ("reason", lines(signer["reason"])),
            ("signed", f"{times.shown(signer['signed'])}, by the signer's clock"),
            ("filed", time_and_row(signer)),
        ]
        if explained["verdict"] and not signer["counted"]:
            items.append(("note", "this signature is not part of the decision"))
        yield Fields(items)
    events = [
        answered["decision"],
        answered.get("cancelled"),
        *answered["refused"],
        *answered["reopened"],
    ]
    if any(events):
        yield "Decisions and refused attempts:"
        yield from _timeline(events)


def _happened(explained: Json) -> Iterator[Block]:
    happened, history = explained["happened"], explained["could_stop"]["shown"]["history"]
    for earlier in history if isinstance(history, list) else ():
        if isinstance(earlier, dict):
            id, what, detail = (earlier.get(key, "?") for key in ("request", "what", "detail"))
            about, id, what = [id, what], str(plain(id)), str(plain(what))
            what = VERDICTS.get(what, what.replace("_", " "))
            which = like(about, f"request {id[:8]} ({what})")
            lead = like(about, "Over a limit") if what == "over limit" else f"Earlier, {which}"
            yield visible(f"{lead}: {detail}")
    attempts = happened["attempts"]
    events = [attempt[key] for attempt in attempts for key in ("pass", "result", "outcome")]
    events += [*happened["tools"], *happened["moved"], happened["stopped"], happened["closed"]]
    yield from _timeline(events)
    if "changes_approvers" in explained:
        yield outcome_sentence(explained)
    elif not attempts:
        yield "The gate has not let the action through on this request."
    for attempt in attempts:
        which = f"Attempt {attempt['attempt']}" if attempts[1:] else "The action"
        if attempt["result"] and "returned" in attempt["result"]:
            yield f"{which} returned:"
            yield Fields(_result(attempt["result"]["returned"]))
        elif not (attempt["result"] or attempt["outcome"]):
            yield f"{which} has no recorded end: it runs still, or was cut off. It may have run."
        elif not (attempt["result"] or happened["tools"] or "candidates" in happened):
            yield f"{which} has no recorded result: only a @gated function or a tool has one."
    if "candidates" in happened:
        yield (
            "Which tool call was this action's is not known: "
            f"{_rows(happened['candidates'])} have the same id, and nothing tells them apart."
        )
    if not any(attempt["result"] for attempt in attempts):
        for tool in (tool for tool in happened["tools"] if "result" in tool):
            yield f"The tool's result (row {tool['seq']}):"
            yield Fields(_result(tool["result"]))


def _result(value: Json) -> list[tuple[str, str]]:
    is_message = isinstance(value, dict) and value.get("type") == "tool" and "content" in value
    if not is_message:
        return leaves(value, "result")
    return [message_field({key: part for key, part in value.items() if key not in _OF_THE_CALL})]


def _timeline(events: list[Event | None]) -> Iterator[Block]:
    if found := sorted(filter(None, events), key=lambda item: int(item["seq"])):
        yield Fields([(time_and_row(event), sentence(event)) for event in found])
