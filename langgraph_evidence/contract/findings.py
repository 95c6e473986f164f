"""What a check of a contract found."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass
class Findings:
    problems: list[str] = field(default_factory=list)
    unknown: list[str] = field(default_factory=list)
    """What could not be checked. This fails the check too, unless the caller allows it."""

    def ok(self, allow_unknown: bool) -> bool:
        return not self.problems and (allow_unknown or not self.unknown)

    def lines(self) -> list[str]:
        return [*self.problems, *(f"unknown: {line}" for line in self.unknown)]
