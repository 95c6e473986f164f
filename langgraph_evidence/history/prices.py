"""Cost, derived from recorded tokens and a price file. What has no price is unknown, never zero."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from decimal import Decimal

from langgraph_evidence.approval import policy_file
from langgraph_evidence.approval.policy_place import Place
from langgraph_evidence.history import lookup
from langgraph_evidence.record import kinds
from langgraph_evidence.record.canonical import Json
from langgraph_evidence.store import search
from langgraph_evidence.store.session import Session

CACHE = ("cache_read", "cache_creation")
_TOKENS_PER_RATE, _MAX_RATE, _PLACES = 1_000_000, 1_000_000_000, 12
_PLAIN_NUMBER = re.compile(r"[0-9]+(\.[0-9]+)?")


@dataclass(frozen=True)
class Prices:
    currency: str
    models: Mapping[str, Mapping[str, Decimal]]
    """Per million tokens, by the model's name as it is recorded."""

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> Prices:
        source = os.fspath(path)
        text = policy_file.read_text(source, "price file")
        top = policy_file.parse_toml(text, source, "price file")
        top.table("currency", "models")
        models = {name: _rates(name, top["models"][name]) for name in top["models"].table()}
        if not models:
            top.fail('lists no model; write [models."NAME"] with input and output below it')
        return cls(top["currency"].word(), models)

    def cost(self, model: str | None, usage: Mapping[str, int] | None) -> Decimal | None:
        """None if the model is not listed, or its tokens were not recorded."""
        rates = self.models.get(model or "")
        if rates is None or usage is None or not is_counted(usage):
            return None
        # LangChain counts cached tokens among the input, and reasoning among the output.
        cached = {name: usage.get(name, 0) for name in CACHE if name in rates}
        fresh = usage["input_tokens"] - sum(cached.values())
        if fresh < 0:
            return None
        tokens = {"input": fresh, "output": usage["output_tokens"], **cached}
        return sum(rates[name] * n for name, n in tokens.items()) / Decimal(_TOKENS_PER_RATE)


def is_counted(usage: Mapping[str, int] | None) -> bool:
    return usage is not None and {"input_tokens", "output_tokens"} <= usage.keys()


def amount(cost: Decimal) -> str:
    """The cost as an exact decimal string, with no exponent."""
    return f"{cost.normalize():f}"


def _rates(name: str, table: Place) -> dict[str, Decimal]:
    Place(name, table.source, table.path).word()
    if inner := next((key for key in table.table() if isinstance(table[key].value, dict)), None):
        table[inner].fail('is a table; put a name with a dot in quotes: [models."gpt-4.1"]')
    return {
        key: _rate(table[key])
        for key in ("input", "output", *table.table("input", "output", *CACHE))
    }


def _rate(place: Place) -> Decimal:
    if place.value is None:
        place.fail("is missing")
    if isinstance(place.value, bool) or not (
        isinstance(place.value, int | Decimal) or _PLAIN_NUMBER.fullmatch(str(place.value))
    ):
        place.fail("must be a plain number like 2.50: the price of a million tokens")
    rate = Decimal(place.value)
    if not (rate.is_finite() and 0 <= rate <= _MAX_RATE and rate == round(rate, _PLACES)):
        place.fail(f"must be from 0 to {_MAX_RATE:,}, with at most {_PLACES} decimal places")
    return abs(rate)


def total(calls: Iterable[Mapping[str, Json]], prices: Prices) -> dict[str, Json]:
    """The events of `model` rows, summed by model. Amounts are decimal strings.

    `known` is what the priced calls cost, and `cost` is the same unless a call is `unknown`.
    """
    found: dict[str | None, dict[str, Json]] = {}
    for call in calls:
        model, usage = call.get("model"), call.get("usage")
        zero = dict.fromkeys(("calls", "input_tokens", "output_tokens", "uncounted", "unknown"), 0)
        line = found.setdefault(model, {"model": model, **zero, "known": Decimal(0)})
        cost = prices.cost(model, usage)
        line["calls"] += 1
        line["uncounted"] += not is_counted(usage)
        line["unknown"] += cost is None
        line["known"] += cost or 0
        for key in ("input_tokens", "output_tokens"):
            line[key] += (usage or {}).get(key, 0)
    lines = sorted(found.values(), key=lambda line: line["model"] or "")
    whole = {key: sum(line[key] for line in lines) for key in ("calls", "unknown", "known")}
    for line in (*lines, whole):
        line["known"] = amount(Decimal(line["known"]))
        line["cost"] = None if line["unknown"] else line["known"]
    return {"currency": prices.currency, **whole, "models": lines}


def recorded_cost(
    session: Session, prices: Prices, thread: str | None, since: str | None, until: str | None
) -> dict[str, Json]:
    """As `total`, with `uncaptured`: the number of runs whose calls are not on record at all."""
    if thread is not None:
        session.read(search.existing(thread))
    uncaptured = 0

    def calls() -> Iterator[Mapping[str, Json]]:
        nonlocal uncaptured
        for name in session.threads() if thread is None else [thread]:
            for row in session.rows(name, ["run", "model"]):
                if not (since or "") <= row.time <= (until or "~"):
                    continue
                if isinstance(row, kinds.Run):
                    uncaptured += not row.capture
                elif isinstance(row, kinds.Model):
                    yield {"model": row.model, "usage": row.usage}

    with lookup.readable(thread):
        found = total(calls(), prices)
    return found | {"cost": None if uncaptured else found["cost"], "uncaptured": uncaptured}
