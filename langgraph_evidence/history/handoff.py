"""Each finished task as a handoff: what it was given, what it produced, and which node is next."""

from __future__ import annotations

from pydantic import Field, SerializerFunctionWrapHandler, model_serializer

from langgraph_evidence.history.contract import Contract, FrozenModel, Node, Source, Thing
from langgraph_evidence.history.steps import StepTree, Task
from langgraph_evidence.record import channels, kinds
from langgraph_evidence.record.canonical import Json
from langgraph_evidence.record.unproven import like, plain, separate


class Item(FrozenModel):
    """Something that a task required or produced."""

    name: str
    source: Source
    present: bool | None
    """Null where the log cannot tell, as for a store, an artifact or the argument of a Send."""
    seq: int | None
    """The row that set it."""


class Handoff(FrozenModel):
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
    unproven: list[str] = Field(default=[])
    """The paths of the names that only an erasure's remainder gives. Left out if there are none."""

    @model_serializer(mode="wrap")
    def _dump(self, fields: SerializerFunctionWrapHandler) -> Json:
        return {key: part for key, part in fields(self).items() if key != "unproven" or part}


def of(tree: StepTree, task: Task, node: Node) -> Handoff:
    saved = task.id is not None
    # A task that a `Send` started is given the Send's argument, and not the state.
    got_state = isinstance(task.row, kinds.TaskWrites) and channels.PUSH not in task.row.path
    required, produced = [], []
    for source, name in node.requires.each():
        known = source == "state" and got_state
        step = task.started_from.last_change.get(name) if known else None
        present, seq = bool(step) if known else None, step.row.seq if step else None
        required.append(Item(name=name, source=source, present=present, seq=seq))
    written: list[Thing] = [("state", to) for to, _ in task.writes if channels.is_state_key(to)]
    for source, name in dict.fromkeys(node.produces.each() + written):
        present = (source, name) in written if source == "state" and saved else None
        seq = task.row.seq if present else None
        produced.append(Item(name=name, source=source, present=present, seq=seq))
    return Handoff(
        thread=tree.thread,
        run=task.row.run,
        seq=task.row.seq,
        time=task.row.time,
        task=task.id,
        required=required,
        produced=produced,
        **separate({"node": task.shown, "next": targets(tree, task)}),
    )


def targets(tree: StepTree, task: Task) -> list[Json] | None:
    """The nodes that a task led to, sorted. A name from an erasure's remainder is `Unproven`."""
    found = {}
    for channel, value in task.writes:
        if (name := channels.target_of(channel)) is not None:
            found[name] = name
        elif channel == channels.SENDS:
            send = tree.values.read(value)
            if not isinstance(send, dict) or "args" not in send:
                return None  # The Send is erased or not legible.
            name = str(plain(target := send["args"][0]))
            found.setdefault(name, like(target, name))
    return None if task.id is None else [found[name] for name in sorted(found)]


def all_of(tree: StepTree, contract: Contract) -> list[Handoff]:
    tasks = [task for task in tree.tasks if not channels.is_internal(task.node)]
    return [of(tree, task, contract.nodes.get(task.node, Node())) for task in tasks]
