"""Each finished task as an envelope: what it was handed, what it made, and who is next."""

from __future__ import annotations

from pydantic import BaseModel, ConfigDict, SerializerFunctionWrapHandler, model_serializer

from langgraph_evidence.history.contract import Contract, Node, Source
from langgraph_evidence.history.steps import GOTO, Task, Trail, is_key
from langgraph_evidence.record.canonical import Json
from langgraph_evidence.record.unproven import like, plain, separate


class _Document(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)


class Item(_Document):
    """Something that a task required or produced."""

    name: str
    source: Source
    present: bool | None
    """Null where the log cannot tell, as for a store, an artifact or the argument of a Send."""
    seq: int | None
    """The row that set it."""


class Handoff(_Document):
    """One finished task of the root graph."""

    thread: str
    run: str | None
    seq: int
    time: str
    node: str
    task: str | None
    """Null if its output was not saved by itself, as under durability="exit"."""
    next: list[str] | None
    """The nodes that it handed over to. Null if that is not on record."""
    required: list[Item]
    """What the contract says it requires."""
    produced: list[Item]
    """What the contract says it produces, and any other state key that it wrote."""
    unproven: list[str] = []
    """The paths of the names that only an erasure's remainder gives. Left out if there are none."""

    @model_serializer(mode="wrap")
    def _dump(self, fields: SerializerFunctionWrapHandler) -> Json:
        return {key: part for key, part in fields(self).items() if key != "unproven" or part}


def of(trail: Trail, task: Task, node: Node) -> Handoff:
    saved = task.id is not None
    pulled = saved and "__pregel_push" not in task.row.fields.get("path", "")
    required = []
    for source, name in node.requires.each():
        step = task.on.since.get(name) if source == "state" and pulled else None
        known = step or (source == "state" and pulled)
        seq = step.row.seq if step else None
        required.append(
            Item(name=name, source=source, present=bool(step) if known else None, seq=seq)
        )
    written = {("state", name): None for name, _ in task.writes if is_key(name)}
    produced = []
    for source, name in dict.fromkeys([*node.produces.each(), *written]):  # type: ignore[assignment]
        present = (source, name) in written if source == "state" and saved else None
        seq = task.row.seq if present else None
        produced.append(Item(name=name, source=source, present=present, seq=seq))
    return Handoff(
        thread=trail.thread,
        run=task.row.fields.get("run"),
        seq=task.row.seq,
        time=task.row.time,
        task=task.id,
        required=required,
        produced=produced,
        **separate({"node": task.shown, "next": targets(trail, task)}),
    )


def targets(trail: Trail, task: Task) -> list[Json] | None:
    """The names, sorted. One that only an erasure's remainder gives is `Unproven`."""
    found = {}
    for channel, value in task.writes:
        if channel.startswith((GOTO, "join:")):
            name = channel.rpartition(":")[2]
            found[name] = name
        elif channel == "__pregel_tasks":
            send = trail.values.read(value)
            if not isinstance(send, dict) or "args" not in send:  # Erased, or opaque.
                return None
            name = str(plain(target := send["args"][0]))
            found.setdefault(name, like(target, name))
    return None if task.id is None else [found[name] for name in sorted(found)]


def all_of(trail: Trail, contract: Contract) -> list[Handoff]:
    tasks = [task for task in trail.tasks if not task.node.startswith("__")]
    return [of(trail, task, contract.nodes.get(task.node, Node())) for task in tasks]
