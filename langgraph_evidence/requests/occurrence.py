"""Where in a run a gate is called: all that finding and opening its request need to know."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Occurrence:
    run: str
    graph: str | None
    node: str
    task: str
    checkpoints: Mapping[str, str]
    """A checkpoint id for each namespace down to the task."""
    place: str
    """Names the gate without the ids that change when `update_state` makes a new checkpoint."""
    tool_call: str | None
    nth: int
    """How many identical calls this attempt at the task has made before."""
    met: set[str]
    """The requests that this attempt's earlier gate calls belong to."""
    edited: bool
    """Whether the run began by editing the state."""
