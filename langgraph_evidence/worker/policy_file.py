"""Keeping savers under the policy that a file holds now, or else under its last good one."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

from langgraph_evidence.approval.policy import Policy
from langgraph_evidence.approval.policy_file import read_text
from langgraph_evidence.errors import EvidenceError
from langgraph_evidence.worker.threads import logger


class PolicyFile:
    def __init__(self, path: str | os.PathLike[str], holders: Sequence[Any]) -> None:
        """Each of `holders` has a `policy` to set. Raises unless the file can be used now."""
        self._path, self._holders = os.fspath(path), holders
        self._text, self._error = read_text(self._path), ""
        self._use(Policy.from_file(path))

    def _use(self, policy: Policy) -> None:
        # A file that is being saved can be empty, and then every request would be denied.
        if not policy.rules:
            raise EvidenceError(f"{self._path} has no rules")
        for holder in self._holders:
            holder.policy = policy

    def reload(self) -> None:
        try:
            if (text := read_text(self._path)) != self._text:
                self._text = text
                self._use(Policy.from_text(text))
                logger.info("%s has changed, and is in force", self._path)
            self._error = ""
        except EvidenceError as error:
            if self._error != str(error):
                logger.error("keeping the last good policy, not %s: %s", self._path, error)
            self._error = str(error)
