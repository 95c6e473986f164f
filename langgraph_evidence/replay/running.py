"""Running a graph on a scratch copy, and comparing what it did with the record."""

from __future__ import annotations

import asyncio
import copy
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from langgraph.types import Command

from langgraph_evidence import compat
from langgraph_evidence.compat import Unsupported
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.record import kinds
from langgraph_evidence.record.canonical import Json
from langgraph_evidence.render.blocks import lines, literal
from langgraph_evidence.replay import manifest as manifests
from langgraph_evidence.replay import models
from langgraph_evidence.replay.manifest import Options
from langgraph_evidence.replay.matching import changes, comparable
from langgraph_evidence.replay.player import Player, gate_place
from langgraph_evidence.replay.recording import Recording
from langgraph_evidence.replay.result import Note, Replay, rule_findings, rule_now
from langgraph_evidence.replay.scratch import OverlayStore, ScratchSaver, config_at
from langgraph_evidence.runs import replaying
from langgraph_evidence.runs.plan import Plan, Wait
from langgraph_evidence.runs.redact import describe

NO_POLICY = "give the policy to apply now; the logged one would prove nothing"
UNRECORDED, UNWRITTEN = "is not in the recorded state", "was written by no node in the replay"
_FAILING_KINDS = {"actions": {"action"}, "decisions": {"action", "decision"}}


def replay(options: Options) -> Plan[Replay]:
    def read() -> Recording:
        from_input = options.mode == "fresh_run" or options.at is None
        return Recording(options.ledger, str(options.thread), options.at, from_input)

    check(options)
    recording: Recording = yield Wait(read, lambda: asyncio.to_thread(read))
    needs_policy = options.same == "decisions" or (options.same and recording.actions)
    if needs_policy and options.policy is None:
        raise EvidenceError(NO_POLICY)
    manual = [row.seq for row in recording.model_calls if row.manual]
    if manual and options.mode != "inspect" and options.models == "restored":
        raise EvidenceError(
            f"row {manual[0]} is a model call made outside LangChain, which cannot be restored "
            "and would be made again; to allow that, ask for fresh models"
        )
    document = manifests.describe(options, recording)
    manifests.write(document, options.manifest)
    if options.plan:
        return Replay(document, None, "Only the manifest was written. Nothing ran.")
    if options.mode == "inspect":
        return _inspect(options, recording, document)
    return (yield from _run(options, recording, document))


def check(options: Options) -> None:
    if options.mode != "inspect":
        compat.check_replay()  # A replay uses no evidence saver, which would make this check.


def _inspect(options: Options, recording: Recording, manifest: Json) -> Replay:
    if options.same is None or options.policy is None:
        return Replay(manifest, None, "Read from the record. Nothing ran.")
    actions, found = recording.actions, list[Note]()
    for action in actions:
        name, asked = action.case.header.name, action.sections["action"]
        place = gate_place(action.case.task, name)
        if f"row {action.case.opened.seq} (request)" in "".join(manifest["erased"]):
            why = "part of the action is erased, and is not judged"
            found.append(Note("stop", place, why))
        else:
            found += rule_findings(place, action, rule_now(options.policy, name, asked, action))
    passed, summary = _judge(options, found, len(actions))
    return Replay(manifest, passed, f"{summary} Nothing ran.", discrepancies=found)


def _run(options: Options, recording: Recording, manifest: Json) -> Plan[Replay]:
    if erased := recording.erased_at_start():
        found = [Note("erased", path, "was erased, and is not guessed") for path in erased]
        return Replay(manifest, False, "Part of the start is erased. Nothing ran.", [], [], found)
    player = Player(options, recording)
    start, given = recording.start.checkpoint, None
    if options.mode == "fresh_run":
        given = recording.projection.view(("", start)).load_input(player.serde.loads_typed)
        if given is None:
            raise EvidenceError("this graph's input is not on record; use checkpoint_resume")
        last = recording.tree.parent(recording.start)
        player.restored.append(Note("input", "", f"the input of row {recording.start.seq}"))
    else:
        last = recording.start
    if last:
        player.restored.append(Note("state", "", f"the checkpoint of row {last.seq}"))
    graph, ending = _on_scratch(player, last, start), "The run failed."
    models.install()
    tokens = replaying.current.set(player), compat.running_config.set(None)
    try:
        ending = yield from _play(graph, player, given, start if given is None else None)
    except Unsupported:
        raise
    except Exception as error:
        player.found.append(Note("error", "", lines(describe(error))))
    finally:
        replaying.current.reset(tokens[0])
        compat.running_config.reset(tokens[1])
    if player.unsupported:
        raise player.unsupported
    then = _values(_on_scratch(player, recording.end, ""), recording.thread)
    now = _values(graph, recording.thread)
    found = [*_differences(player), *player.found]
    for key in then | now:
        old, new = ({key: state[key]} if key in state else {} for state in (then, now))
        found += (Note("value", key, change) for change in changes(old, new))
    for key in options.keys:
        if key not in then:
            found.append(Note("value", key, UNRECORDED))
        elif key not in graph.checkpointer.written:
            found.append(Note("value", key, UNWRITTEN))
    passed, summary = _judge(options, found, len(options.keys) or player.compared)
    return Replay(manifest, passed, f"{summary} {ending}", player.restored, player.ran, found)


def _on_scratch(player: Player, last: kinds.Checkpoint | None, before: str) -> Any:
    graph = copy.copy(player.options.graph)
    graph.checkpointer = ScratchSaver(player.recording, last, before, player.serde)
    graph.store, graph.cache = None if graph.store is None else OverlayStore(graph.store), None
    return graph


def _play(graph: Any, player: Player, given: Any, start: str | None) -> Plan[str]:
    """Go on through each pause that the record went through, and say how that ended."""
    options, recording = player.options, player.recording

    def invoke(given: Any, checkpoint: str | None) -> Wait:
        where = config_at(recording.thread, checkpoint)["configurable"]
        # Setting the cache to None in the config also turns off the cache of every subgraph.
        configurable = {**options.config.get("configurable", {}), **where, compat.CACHE: None}
        config = {**options.config, "configurable": configurable}
        return Wait.method(
            graph, "invoke", given, config, context=options.context, durability="sync"
        )

    breakpoints = len(recording.runs)
    while True:
        yield invoke(given, start)
        state, start = graph.get_state({"configurable": {"thread_id": recording.thread}}), None
        pauses = [(task.name, one) for task in state.tasks for one in task.interrupts]
        asked = {p.id: player.answer(node, p) for node, p in pauses if p.id not in player.stops}
        early = len(graph.checkpointer.supersteps) < recording.supersteps
        at_end = recording.end.next and not (recording.end_began or early)
        if answers := {id: answer[0] for id, answer in asked.items() if answer}:
            given = Command(resume=answers)
        elif player.stops:
            return f"It stopped at {literal([*dict.fromkeys(player.stops.values())])}."
        elif not (pauses or state.next):
            return "It ran to the end."
        elif pauses or at_end or not breakpoints:
            where = literal([task.name for task in state.tasks])
            if early or not (recording.end.next or recording.end_began):
                why = f"it paused at {where}, unlike the record"
                player.found.append(Note("stop", "", why))
            return f"It paused at {where}."
        else:
            given, breakpoints = None, breakpoints - 1


def _values(graph: Any, thread: str) -> dict[str, Json]:
    """The final state, read through the graph: only its reducers can evaluate a `DeltaChannel`."""
    if (saved := graph.checkpointer.get_tuple(config_at(thread, None))) is None:
        return {}
    values, channels = graph.get_state(saved.config).values, graph.stream_channels_asis
    return dict(comparable({channels: values} if isinstance(channels, str) else values))


def _differences(player: Player) -> Iterator[Note]:
    stopped = bool(player.stops) or any(one.kind == "error" for one in player.found)
    for items in (player.prompts, player.questions, player.actions):
        for item in items.differences(stopped, player.quote_unrecorded):
            yield Note(items.kind, *item)
    if (steps := player.recording.nodes_run) is not None:
        now = Counter(
            one.place for one in player.ran if one.kind == "node" and "/" not in one.place
        )
        then = Counter(steps)
        for node in then | now:
            if then[node] != now[node]:
                yield Note("step", node, f"ran {then[node]} time(s), and now {now[node]}")


def failing(options: Options, found: Sequence[Note]) -> list[Note]:
    """The discrepancies that the criterion does not allow."""
    if options.keys:
        return [one for one in found if one.kind == "value" and one.place in options.keys]
    return [one for one in found if one.kind in _FAILING_KINDS[options.same]]


def _judge(options: Options, found: list[Note], compared: int) -> tuple[bool, str]:
    what = f"values of {literal(options.keys)}" if options.keys else options.same
    if any(one.kind in ("stop", "error") for one in found):
        return False, f"The replay was cut short, so the {what} are not shown to be the same."
    if failing(options, found):
        return False, f"The {what} are not shown to be the same."
    if not compared:
        return False, f"There are no {what} to compare."
    return True, f"The {what} are the same ({compared} compared)."
