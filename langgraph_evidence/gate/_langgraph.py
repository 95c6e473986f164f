"""Every private LangGraph name that the gate relies on. A test fails when one of them moves."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from langgraph_evidence.checkpoint._langgraph import RESUME

SEND = "__pregel_send"
CHECKPOINTER = "__pregel_checkpointer"
SCRATCHPAD = "__pregel_scratchpad"
REPLAY_STATE = "__pregel_replay_state"


def take_bare_answer(configurable: Mapping[str, Any]) -> object:
    """Use up the value of `Command(resume=value)`, so that no `interrupt()` gets it."""
    return configurable[SCRATCHPAD].get_null_resume(True)


def keep_answers(configurable: Mapping[str, Any], bare: object = None) -> None:
    """Store with the task the answers that its `interrupt()` calls have yet to be given."""
    answers = configurable[SCRATCHPAD].resume
    if bare is not None:
        answers.append(bare)
    if answers:
        configurable[SEND]([(RESUME, answers)])
