"""Programs as data. A seed gives one, and `player.py` says what each step does."""

import random
from typing import NamedTuple

MODES = "sync", "async", "exit"
ORDERED, RACED, GATED = ("a", "b"), "raced", "gated"
"""Threads. What happens in the first two is put in order by events, so it can be compared."""
_SIMPLE = ["invoke", "resume", "go_on", "fork", "update", "delete", "prune", "collect", "pick_up"]
_KINDS = [*_SIMPLE, "invoke", "resume", *["stream"] * 4, *["hold"] * 4, "race", "race", "approve"]
_KINDS += ["cancel_at_gate"]


class Step(NamedTuple):
    kind: str
    thread: str
    durability: str
    options: dict
    meanwhile: tuple = ()
    """What happens while this step's run is inside a node."""


def make(seed, length):
    rng = random.Random(seed)
    return [_step(rng, rng.choice(_KINDS), rng.choices(ORDERED, [3, 1])[0]) for _ in range(length)]


def _step(rng, kind, thread):
    durability, options, meanwhile = rng.choice(MODES), {}, ()
    if kind in ("invoke", "stream", "hold"):
        options["given"] = rng.choice(["plain", "asks", "asks", "fails", "answer", "none"])
    if kind in ("stream", "approve"):
        options["leave"] = rng.choice(["keep", "close", "drop", "drop"])
        options["fuse"] = rng.choice([None, *rng.sample(range(1, 300), 3)])
    if kind == "stream":
        options["at"] = rng.choice([1, 2, 3, 4, "first", "last", "__interrupt__"])
    elif kind == "hold":
        options["node"] = rng.choice(["first", "ask", "last"])
        options["then"] = rng.choice(["go", "go", "fail", "cancel"])
        kinds = rng.choices([*_SIMPLE, "delete", "delete", "prune", "stream"], k=rng.randint(1, 2))
        meanwhile = tuple(_step(rng, inner, thread) for inner in kinds)
    elif kind in ("fork", "update"):
        options["back"] = rng.choice([0, 0, 1, 2, 3, 5])
        if kind == "update":
            options["as_node"] = rng.choice([None, None, "first", "inner", "__copy__"])
    elif kind == "prune":
        options["strategy"] = rng.choice(["keep_latest", "keep_latest", "delete"])
    elif kind == "pick_up":
        options["how"] = rng.choice(["finish", "close"])
    elif kind == "cancel_at_gate":
        options["behind_another"] = rng.random() < 0.5
    elif kind == "race":
        rivals = rng.choices(["run", "break", "cancel", "update", "delete", "prune"], k=2)
        options["rivals"] = [(rival, rng.randrange(40)) for rival in ["run", *rivals]]
    thread = {"race": RACED, "approve": GATED, "cancel_at_gate": GATED}.get(kind, thread)
    return Step(kind, thread, durability, options, meanwhile)


def text(steps, indent="  "):
    return "".join(
        f"{indent}{step.kind} {step.thread} {step.durability} {step.options or ''}\n"
        + text(step.meanwhile, indent + "    ")
        for step in steps
    )
