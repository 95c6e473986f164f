"""Running a graph on a scratch copy, and holding what it did against the record."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Iterator
from typing import Any

from langchain_core.runnables.config import var_child_runnable_config
from langgraph.types import Command

from langgraph_evidence import compat
from langgraph_evidence.compat import Unsupported
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.record.canonical import Json
from langgraph_evidence.record.rows import Row
from langgraph_evidence.render.blocks import lines, literal
from langgraph_evidence.replay import models
from langgraph_evidence.replay.manifest import Options
from langgraph_evidence.replay.matching import Pool, changes, view
from langgraph_evidence.replay.player import Player, gate_place
from langgraph_evidence.replay.recording import Recording
from langgraph_evidence.replay.result import Discrepancy, Replay, rule_findings
from langgraph_evidence.replay.scratch import Overlay, Scratch, config_at
from langgraph_evidence.runs import replaying
from langgraph_evidence.runs.plan import Plan, Wait
from langgraph_evidence.runs.redact import describe

_FAILS = {"actions": {"action"}, "decisions": {"action", "decision"}}


def inspect(order: Options, record: Recording, manifest: Json) -> Replay:
    if order.same is None or order.policy is None:
        return Replay(manifest, None, "Read from the record. Nothing ran.")
    actions, found = record.actions(), list[Discrepancy]()
    for action in actions:
        name, asked = action.case.header.name, action.sections["action"]
        place = gate_place(action.case.task, name)
        if f"row {action.case.opened.seq} (request)" in "".join(manifest["erased"]):
            found.append(
                Discrepancy("stop", place, "part of the action is erased, and is not judged")
            )
        else:
            found += rule_findings(place, action.case, order.policy.match(name, asked))
    passed, summary = _judge(order, found, len(actions))
    return Replay(manifest, passed, f"{summary} Nothing ran.", discrepancies=found)


def check_names() -> None:
    """A replay has no evidence saver to check them."""
    compat.check_replay()


def run(order: Options, record: Recording, manifest: Json) -> Plan[Replay]:
    if erased := record.erased_at_start():
        found = [Discrepancy("erased", path, "was erased, and is not guessed") for path in erased]
        return Replay(manifest, False, "Part of the start is erased. Nothing ran.", [], [], found)
    serde = order.serde
    player = Player(record, serde, order.policy, order.doubles, order.models == "restored")
    start, given = record.start.fields["checkpoint"], None
    if order.mode == "fresh_run":
        at_input = Scratch(record, record.start, start, serde).get(config_at(record.thread, start))
        if not at_input or (given := at_input["channel_values"].get("__start__")) is None:
            raise EvidenceError("this graph's input is not on record; use checkpoint_resume")
        last = next(reversed(record.ancestors(record.start)[:-1]), None)
        player.restored.append(Discrepancy("input", "", f"the input of row {record.start.seq}"))
    else:
        last = record.start
    if last:
        player.restored.append(Discrepancy("state", "", f"the checkpoint of row {last.seq}"))
    graph, ending = _on_scratch(order, record, last, start), "The run failed."
    models.install()
    tokens = replaying.current.set(player), var_child_runnable_config.set(None)
    try:
        ending = yield from _play(order, graph, player, given, None if given is not None else start)
    except Unsupported:
        raise
    except Exception as error:
        player.found.append(Discrepancy("error", "", lines(describe(error))))
    finally:
        replaying.current.reset(tokens[0])
        var_child_runnable_config.reset(tokens[1])
    if player.unsupported:
        raise player.unsupported
    then, now = _values(_on_scratch(order, record, record.end, ""), record), _values(graph, record)
    found = [*_differences(player), *player.found]
    for key in then | now:
        old, new = ({key: state[key]} if key in state else {} for state in (then, now))
        found += (Discrepancy("value", key, change) for change in changes(old, new))
    for key in order.keys:
        if key not in then:
            found.append(Discrepancy("value", key, "is not in the recorded state"))
        elif key not in graph.checkpointer.written:
            found.append(Discrepancy("value", key, "was written by no node in the replay"))
    passed, summary = _judge(order, found, len(order.keys) or player.compared)
    return Replay(manifest, passed, f"{summary} {ending}", player.restored, player.ran, found)


def _on_scratch(order: Options, record: Recording, last: Row | None, before: str) -> Any:
    graph = copy.copy(order.graph)
    graph.checkpointer = Scratch(record, last, before, order.serde)
    graph.store, graph.cache = None if graph.store is None else Overlay(graph.store), None
    return graph


def _play(order: Options, graph: Any, player: Player, given: Any, start: str | None) -> Plan[str]:
    """Go on through each pause that the record went through, and say how that ended."""
    record = player.record

    def invoke(given: Any, checkpoint: str | None) -> Wait:
        where = config_at(record.thread, checkpoint)["configurable"]
        # In the config, no cache outranks the cache of every subgraph too.
        configurable = {**order.config.get("configurable", {}), **where, compat.CACHE: None}
        config = {**order.config, "configurable": configurable}
        options = {"context": order.context, "durability": "sync"}
        return Wait(
            lambda: graph.invoke(given, config, **options),
            lambda: graph.ainvoke(given, config, **options),
        )

    breakpoints = len(record.runs)
    while True:
        yield invoke(given, start)
        state, start = graph.get_state({"configurable": {"thread_id": record.thread}}), None
        pauses = [(task.name, one) for task in state.tasks for one in task.interrupts]
        asked = {p.id: player.answer(node, p) for node, p in pauses if p.id not in player.stops}
        early = len(graph.checkpointer.supersteps) < record.supersteps
        at_end = record.end.fields.get("next") and not (record.end_began or early)
        if answers := {id: answer[0] for id, answer in asked.items() if answer}:
            given = Command(resume=answers)
        elif player.stops:
            return f"It stopped at {literal([*dict.fromkeys(player.stops.values())])}."
        elif not (pauses or state.next):
            return "It ran to the end."
        elif pauses or at_end or not breakpoints:
            where = literal([task.name for task in state.tasks])
            if early or not (record.end.fields.get("next") or record.end_began):
                player.found.append(
                    Discrepancy("stop", "", f"it paused at {where}, unlike the record")
                )
            return f"It paused at {where}."
        else:
            given, breakpoints = None, breakpoints - 1


def _values(graph: Any, record: Recording) -> dict[str, Json]:
    """Through the graph, whose reducers make the value of a DeltaChannel."""
    if (saved := graph.checkpointer.get_tuple(config_at(record.thread, None))) is None:
        return {}
    values, channels = graph.get_state(saved.config).values, graph.stream_channels_asis
    return dict(view({channels: values} if isinstance(channels, str) else values))


def _differences(player: Player) -> Iterator[Discrepancy]:
    stopped = bool(player.stops)
    pools: dict[str, Pool[Any]]
    pools = {"prompt": player.prompts, "question": player.questions, "action": player.actions}
    for kind, pool in pools.items():
        yield from (Discrepancy(kind, *item) for item in pool.differences(stopped))
    if (steps := player.record.steps()) is not None:
        now = Counter(
            one.place for one in player.ran if one.kind == "node" and "/" not in one.place
        )
        then = Counter(steps)
        for node in then | now:
            if then[node] != now[node]:
                yield Discrepancy("step", node, f"ran {then[node]} time(s), and now {now[node]}")


def _judge(order: Options, found: list[Discrepancy], compared: int) -> tuple[bool, str]:
    what = f"values of {literal(order.keys)}" if order.keys else order.same
    kinds = set() if order.keys else _FAILS[order.same]
    if any(one.kind in ("stop", "error") for one in found):
        return False, f"The replay was cut short, so the {what} are not shown to be the same."
    if any(one.kind in kinds or (one.kind == "value" and one.place in order.keys) for one in found):
        return False, f"The {what} are not shown to be the same."
    if not compared:
        return False, f"There are no {what} to compare."
    return True, f"The {what} are the same ({compared} compared)."
