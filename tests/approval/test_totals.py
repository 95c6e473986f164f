"""Each way of keeping a running total gives what adding up afresh gives."""

from decimal import Decimal

from hypothesis import given
from hypothesis import strategies as st

from langgraph_evidence.approval.limit import Limit, Share
from langgraph_evidence.approval.rule import Match
from langgraph_evidence.approval.totals import Totals
from langgraph_evidence.record.canonical import later
from langgraph_evidence.verify import standalone

START = "2030-01-01T00:00:00.000000Z"
LIMITS = [Limit(sum="a", max=1, window=window) for window in (None, 3, 10)]
RULE = Match(name="r", action="pay", band="act", limits=LIMITS)
AMOUNTS = st.sampled_from(["0", "0.1", "7", "1" + "0" * 40]).map(Decimal)
PASSES = st.tuples(st.integers(1, 4), st.integers(0, 5), st.integers(0, 3), AMOUNTS)


@given(st.lists(PASSES, max_size=25))
def test_a_running_total_is_the_sum_of_each_other_actions_last_pass_in_the_window(passes):
    totals, alone, last, second = Totals(), standalone.Running(), {}, 0
    for step, slow_by, own, amount in passes:
        counted, clock = later(START, second := second + step), later(START, second - slow_by)
        shares = {RULE.measures[0]: Share("key", amount)}
        with standalone.localcontext(standalone.EXACT):
            expected = [
                sum(k[1] for k, t in last.items() if t > one.since(clock) and k != (own, amount))
                for one in LIMITS
            ]
            found = [alone.total(one.window, one.since(clock), (own, amount)) for one in LIMITS]
            alone.add(counted, amount, (own, amount))
        assert totals.seen([RULE], shares, own, clock)["r"] == found == expected
        totals.add(shares, own, counted)
        last[own, amount] = counted
