"""Which policy was in force when, as far as rows show it."""

import pytest

from langgraph_evidence import EvidenceError, Ledger, Policy, sign
from langgraph_evidence.record.canonical import timestamp
from tests.support.cli import run
from tests.support.graphs import drop_triggers
from tests.support.shop import LOOSER, revoke_lead


@pytest.fixture
def looser(keys):
    return Policy.from_text(keys.policy_text().replace(*LOOSER))


def use(desk, *policies):
    """A run under each in turn. Returns the time just after each."""
    moments = []
    for policy in policies:
        desk.backend.saver.policy = policy
        name = f"t{9 - len(desk.ledger.threads())}"  # Against the order of time.
        desk.ask(name, amount=20) if policy else desk.put(name)
        moments.append(timestamp())
    return moments


def says(desk, *options):
    done = run("policies", *options, "--db", desk.backend.db)
    assert done.code == 0, done.err
    return " ".join(done.out.split())


def digest_at(desk, time):
    return (desk.ledger.policy_at(time)["policy"] or {}).get("digest")


def test_each_policy_is_listed_with_when_it_was_used(any_desk, policy, looser):
    start = timestamp()
    _, changed, end = use(any_desk, policy, policy, looser)
    old, new = any_desk.ledger.policies()
    assert [(p["digest"], p["requests"]) for p in (old, new)] == [
        (policy.digest, 2),
        (looser.digest, 1),
    ]
    assert start < old["first"] < old["last"] < changed < new["first"] <= new["last"] < end
    assert [(p["until"], p["then"]) for p in (*old["periods"], *new["periods"])] == [
        (new["first"], looser.digest),
        (None, None),
    ]
    assert [digest_at(any_desk, time) for time in (changed, new["first"], "now")] == [
        *(policy.digest, looser.digest, looser.digest)
    ]
    assert run("policies", "--json", "--db", any_desk.backend.db).json == [old, new]
    assert "not when it was deployed" in says(any_desk)
    assert "cannot show when in between" in says(any_desk, "--at", changed)
    shown = says(any_desk, "--at", "now")
    assert "small-refund refund act when amount gt 0; when amount lte 100" in shown
    assert "finance-lead Finance lead finance 2 keys" in shown
    assert "cannot show whether that changed" in shown


def test_a_policy_that_comes_back_has_two_periods(desk, policy, looser):
    moments = use(desk, policy, looser, policy)
    assert [len(item["periods"]) for item in desk.ledger.policies()] == [2, 1]
    found = [desk.ledger.policy_at(time) for time in moments]
    assert [(each["policy"]["digest"], each["others"]) for each in found] == [
        (policy.digest, []),
        (looser.digest, [policy.digest]),
        (policy.digest, []),
    ]
    assert "at once" not in says(desk)


def test_two_policies_in_use_at_once_are_both_named(desk, policy, looser):
    moments = use(desk, *[policy, looser] * 4)
    assert f"{policy.digest[:12]} took turns with {looser.digest[:12]}, in 4 periods" in says(desk)
    assert f"{looser.digest[:12]} may have been in use too" in says(desk, "--at", moments[2])
    assert "may have been in use too" in says(desk, "--diff", moments[2], "now")


def test_a_day_names_every_policy_of_that_day(desk, policy, looser, let_pass):
    let_pass(days=-2)
    use(desk, policy)
    let_pass(days=0)
    [day] = [time[:10] for time in use(desk, looser)]
    found = desk.ledger.policy_at(day)
    assert (found["policy"]["digest"], found["others"]) == (looser.digest, [policy.digest])


def test_a_time_without_a_policy_is_said_to_have_none(desk, policy):
    assert says(desk) == "Policies No row names a policy."
    _, without, _ = use(desk, policy, None, policy)
    assert [item["digest"] for item in desk.ledger.policies()] == [policy.digest]
    assert "no policy, from" in says(desk)
    for time, why in (("2001-01-01", "no run had been recorded"), (without, "had none")):
        assert digest_at(desk, time) is None
        assert why in says(desk, "--at", time)
        with pytest.raises(EvidenceError, match="no policy in force"):
            desk.ledger.policy_diff(time, "now")


def test_a_signature_filed_under_an_old_policy_does_not_bring_it_back(desk, policy, looser, keys):
    first, second = desk.ask("a"), desk.ask("b")
    use(desk, looser)
    own = Policy.from_text(keys.policy_text().replace("lte = 50", "lte = 7"))
    Ledger.open(desk.backend.db).submit(sign(first, keys.lead, reason="Fine."))
    Ledger.open(desk.backend.db, own).submit(sign(second, keys.lead, reason="Fine."))
    found = [(len(item["periods"]), item["signatures"]) for item in desk.ledger.policies()]
    assert (found, digest_at(desk, "now")) == ([(1, 1), (1, 0), (0, 1)], looser.digest)
    assert f"{own.digest[:12]} was used only for signatures" in says(desk)


@pytest.mark.filterwarnings("ignore:observe is on")
def test_the_difference_names_each_changed_part(desk, policy, keys):
    text = revoke_lead(keys.policy_text(), keys).replace(*LOOSER).replace("quorum = 2", "")
    text = text.replace('name = "notice"', 'name = "mail"')
    before, _ = use(desk, policy, new := Policy.from_text("observe = true\n" + text))
    changes = desk.ledger.policy_diff(before, new.digest[:6].upper())["changes"]
    found = {".".join(each["path"]): (each.get("before"), each.get("after")) for each in changes}
    assert found.pop("rules.small-refund.when.amount.lte") == (50, 100)
    assert found.pop("rules.huge-refund.quorum") == (2, 1)
    assert found.pop("observe") == (False, True)
    assert found.pop("rules.notice")[1] is found.pop("rules.mail")[0] is None
    assert set(found) == {"order", "approvers.finance-lead.keys", "approvers.finance-lead.revoked"}
    shown = says(desk, "--diff", before, "now")
    assert f'approvers.finance-lead.keys removed "{keys.lead.public}"' in shown
    assert keys.lead_spare.public not in shown
    assert "Nothing differs." in says(desk, "--diff", "now", "now")


def test_rules_that_only_swap_places_differ(desk, keys):
    rules = [f'[[rules]]\nname = "{x}"\naction = "{x}"\nband = "act"\n' for x in "ab"]
    old, new = (Policy.from_text(keys.policy_text("".join(rules[::way]))) for way in (1, -1))
    use(desk, old, new)
    assert desk.ledger.policy_diff(old.digest, new.digest)["changes"] == [
        {"path": ["order"], "before": ["a", "b"], "after": ["b", "a"]}
    ]


def test_a_policy_that_was_changed_or_that_no_row_names_is_not_shown(desk, policy, looser):
    use(desk, policy)
    drop_triggers(desk.backend)
    desk.backend.sql(f"UPDATE evidence_policies SET body = '{looser.document}'")
    desk.backend.sql(f"INSERT INTO evidence_policies SELECT '{looser.digest}', '{looser.document}'")
    assert [(p["digest"], p["content"]) for p in desk.ledger.policies()] == [(policy.digest, None)]
    assert "or was changed" in says(desk)
    assert "lte" not in says(desk, "--at", "now")
    with pytest.raises(EvidenceError, match="or was changed"):
        desk.ledger.policy_diff("now", "now")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--at", "31/03/2026"], "the year must come first"),
        (["--at", "20260331"], "a date is written like"),
        (["--at", ""], "is not a time"),
        (["--at", "now", "--diff", "1d", "now"], "not both"),
        (["--diff", "now"], "requires 2 arguments"),
    ],
)
def test_wrong_use_names_its_cause(filled, options, cause):
    done = run("policies", "--db", filled.db, *options)
    assert (done.code, cause in done.err) == (2, True), done.err
