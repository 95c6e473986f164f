"""The export's verifier on its own: the line of decisions.jsonl that it holds a request to."""

import pytest

from langgraph_evidence.verify.standalone import ERASED, WITHHELD, Unproven
from tests.support.sheets import GONE, Sheet, at


@pytest.fixture
def sheet(keys):
    return Sheet(keys)


def last(sheet, **options):
    return sheet.decisions(**options)[-1]


def call(amount=400, name="refund", id="c"):
    return {"id": id, "name": name, "args": {"amount": amount}}


def play(sheet, story):
    """Each word is a row. `m5` is a reply that proposes the call for 5, and `t5` its tool's row.

    A word can end in `@` and its task. Runs, checkpoints and requests are as the table has them.
    """
    run = "r0"
    for word in story.split():
        word, _, task = word.partition("@")
        kind, rest = word[0], word[1:]
        row = {"run": run} | ({"task": task} if task else {})
        if word in ("input", "resume", "off", "off-resume") or kind == "F":
            given = "input" if word in ("input", "off") else "command"
            fields = {"forks": rest} if kind == "F" else {"capture": "off" not in word}
            sheet.add("run", run=(run := f"r{len(sheet.rows)}"), given=given, **fields)
        elif kind == "m":
            proposed = [call(int(amount)) for amount in rest.split(",") if amount]
            ids = {"tool_calls": ["c"] * len(proposed)} if proposed else {}
            sheet.add("model", reply={"tool_calls": proposed}, **ids | row)
        elif kind == "t":
            sheet.add("tool", call="c", name="refund", args={"amount": int(rest)}, **row)
        elif kind == "C":  # `Cba` is checkpoint b, whose parent is a.
            sheet.add("checkpoint", checkpoint=rest[0], parent=rest[1:] or None, data=0, **row)
        elif kind == "S":
            fields = {"": {}, "fork": {"fork": True}, "source": {"source": "fork"}}[rest]
            sheet.add("checkpoint", ns="sub", checkpoint="s", **fields | row)
        elif word == "late":
            sheet.add("model", reply={}, run="another")
        elif word == "error":
            sheet.add("model", **row)
        elif word == "pass":
            sheet.passes(**row)
        else:
            sheet.ask(**row | {"ask": {"call": "c"}, "plain": {}}[word])
    return sheet


def saw(decision):
    found = decision["saw"]
    return found["link"], found["model"]["seq"] if found["model"] else found.get("candidates")


@pytest.mark.parametrize(
    ("story", "link", "seq"),
    [
        ("ask", "none", None),
        ("input m400 m ask", "recorded", 2),
        ("input m5 ask", "recorded", 2),
        ("input m400 input ask", "recorded", 2),
        ("input m400 t400 input ask", "none", None),
        ("input m400 ask input ask", "none", None),
        ("input m m error plain", "inferred", 3),
        ("input m resume plain", "inferred", 2),
        ("input m input plain", "none", None),
        ("input m t1 plain plain", "inferred", 2),
        ("input m off-resume plain", "capture_off", None),
        ("input m off-resume resume plain", "capture_off", None),
        ("input m400 off ask", "capture_off", None),
        ("off input ask", "none", None),
        ("input m400 off-resume ask", "recorded", 2),
        ("input m5 off-resume ask", "ambiguous", [2]),
        ("input m5 off-resume resume ask", "ambiguous", [2]),
        ("input m5 off input ask", "ambiguous", [2]),
        ("off m5 ask", "recorded", 2),
        ("input m400 m5 ask", "recorded", 2),
        ("input m5 m400 ask", "recorded", 3),
        ("input m400 m400 ask", "ambiguous", [2, 3]),
        ("input m5,6 ask", "ambiguous", [2]),
        ("input m400 t400 m400 ask", "recorded", 4),
        ("input m400 ask m400 ask", "recorded", 4),
        ("input m400@a:1 t400 m400@a:2 ask", "recorded", 4),
        ("input m400@a:1 t400 m400@b:2 ask", "ambiguous", [2, 4]),
        ("input m400@g:1|a:1 t400 m400@g:1|b:2 ask", "ambiguous", [2, 4]),
        ("input m400 t400 m400@b:1 t400 m400@c:1 t400 m400 ask", "ambiguous", [4, 6, 8]),
        ("input m400 t400 m400 Sfork ask", "ambiguous", [2, 4]),
        ("input m400 t400 m400 Ssource ask", "ambiguous", [2, 4]),
        ("input m400 t400 m400 S ask", "recorded", 4),
        ("input m5 t5@other ask", "ambiguous", [2]),
        ("input m5 t5@other ask@other ask", "ambiguous", [2]),
        ("input m5 t5@act:0 ask", "recorded", 2),
        ("input m5 ask@other ask", "recorded", 2),
        ("input m400@g:1|a:1 m400@g:2|a:1 ask@g:1|b:1", "recorded", 2),
        ("input m400@g:1|h:1|a:1 m400@g:1|h:2|a:1 ask@g:1|h:2|b:1", "recorded", 3),
        ("input m400@g:1|a:1 m400@g:10|a:1 m400 ask@g:1|b:1", "recorded", 2),
        ("input m400@a:1 ask@g:1|b:1", "recorded", 2),
        ("input m Ca m Cba resume plain", "inferred", 4),
        ("input m Ca m Cba Fa Cca plain", "inferred", 2),
        ("input m Ca m Cba Fa m Cca plain", "inferred", 7),
        ("input m Ca m Cba Fa m m Cca plain", "inferred", 8),
        ("input m Ca m Cba Fa plain", "inferred", 2),
        ("input m Ca m Cba Fa m plain", "inferred", 7),
        ("input m Ca m Cba Fa plain Cca", "inferred", 2),
        ("input m Ca m Cba Fa Cca m Cdc plain", "inferred", 8),
        ("input m Ca m Cba resume Cba plain", "inferred", 4),
        ("input m Ca m Cba resume Cc plain", "none", None),
        ("input m Ca resume m resume Cba plain", "inferred", 5),
        ("input m Ca m Cba Fa Cca late plain", "inferred", 8),
        ("input m5 resume off-resume ask", "ambiguous", [2]),
        ("m5 resume off-resume ask", "ambiguous", [1]),
        ("input m400 t400 resume input ask", "none", None),
        ("input m400 t400 Sfork t400 m400 ask", "recorded", 6),
        ("input m5 t5@act:0 t5@other ask", "ambiguous", [2]),
        ("input m resume Caz plain", "inferred", 2),
    ],
)
def test_a_request_is_linked_to_the_reply_that_led_to_it(sheet, story, link, seq):
    assert saw(last(play(sheet, story))) == (link, seq)


@pytest.mark.parametrize(
    ("story", "link", "seq"),
    [
        ("input m400 m5 ask", "recorded", 3),
        ("input m400 t400 input ask", "recorded", 2),
        ("input m Ca m Cba Fa plain", "inferred", 4),
    ],
)
def test_the_first_release_took_the_latest_reply(sheet, story, link, seq):
    assert saw(last(play(sheet, story), first_release=True)) == (link, seq)


@pytest.mark.parametrize(
    ("proposed", "fits"),
    [
        ({"reply": {"tool_calls": [call(5), call(id="other"), "text"]}}, False),
        ({"reply": {"tool_calls": [call(name="other")]}}, False),
        ({"reply": {"tool_calls": [call(5)]}, "others": [{"tool_calls": [call()]}]}, True),
        ({"reply": {}, "others": ["text", {"tool_calls": [call(5)]}]}, False),
        ({"reply": ERASED}, True),
    ],
)
def test_a_repeated_id_is_told_apart_by_name_and_arguments(sheet, proposed, fits):
    play(sheet.add("model", tool_calls=["c"], **proposed), "m400 ask")
    assert saw(last(sheet)) == (("ambiguous", [1, 2]) if fits else ("recorded", 2))


@pytest.mark.parametrize("reply", [ERASED, {"tool_calls": [call(name=ERASED)]}])
def test_a_reply_that_is_not_proven_is_not_chosen_for_being_the_last_one_left(sheet, reply):
    play(sheet.add("model", tool_calls=["c"], reply=reply), "m5 ask")
    assert saw(last(sheet)) == ("ambiguous", [1, 2])


def test_an_action_with_a_field_gone_singles_out_no_reply(sheet):
    play(sheet, "m400 m5").ask(call="c", more={"email": "a"}).erase("email", GONE)
    assert saw(last(sheet)) == ("ambiguous", [1, 2])


@pytest.mark.parametrize(("between", "link"), [(2999, "inferred"), (3000, "none")])
def test_a_reply_is_looked_for_among_the_last_three_thousand_calls(sheet, between, link):
    thread = play(sheet, "m").thread()
    for _ in range(between):
        thread.add({"kind": "tool"})
    thread.add(request := sheet.ask().rows[-1].fields)
    assert thread.replies([request], False)[0] == link


def test_a_gate_need_not_have_the_name_of_its_tool(sheet):
    play(sheet, "m400 m5").ask(name="pay", call="c")
    assert saw(last(sheet)) == ("recorded", 1)


@pytest.mark.parametrize(
    ("story", "tools", "candidates"),
    [
        ("m400 ask pass t5@act:0", [4], None),
        ("m400 ask t400@act:0 pass", [], None),
        ("m400 ask pass t400@other", [], None),
        ("m400 ask pass resume t400@act:0", [], None),
        ("m400 ask pass t5@act:0 t400@act:0", [5], None),
        ("m400 ask pass t400@act:0 t400@act:0", [], [4, 5]),
        ("m400 ask pass@z t400@z pass t400@act:0 pass@y t400@y", [4, 6, 8], None),
        ("m400,5 ask pass t5@act:0", [], None),
        ("m400 m400 ask pass t5@act:0", [], None),
        ("m ask pass t5@act:0", [4], None),
    ],
)
def test_a_tool_call_belongs_to_a_pass_in_its_run_and_task(sheet, story, tools, candidates):
    happened = last(play(sheet, story))["happened"]
    assert [tool["seq"] for tool in happened["tools"]] == tools
    assert happened.get("candidates") == candidates


def test_the_first_release_took_every_tool_call_with_the_id(sheet):
    play(sheet, "m400 ask pass t5@act:0 t400@act:0")
    assert len(last(sheet, first_release=True)["happened"]["tools"]) == 2


def test_another_tools_call_with_the_same_id_is_left_out(sheet):
    play(sheet, "m400 ask pass t400@act:0")
    sheet.add("tool", call="c", name="other", args={}, task="act:0", run="r0")
    assert [tool["seq"] for tool in last(sheet)["happened"]["tools"]] == [4]


def test_an_inferred_reply_need_not_have_proposed_the_action(sheet):
    sheet.add("model", reply={"tool_calls": [call(5, id=None)]}).ask()
    assert saw(last(sheet)) == ("inferred", 1)


def test_a_request_without_a_call_has_no_tool(sheet):
    sheet.ask().passes().add("tool", task="act:0")
    assert last(sheet)["happened"]["tools"] == []


def data(metadata=None, **channels):
    return {"checkpoint": {"channel_values": channels}, "metadata": metadata}


@pytest.mark.parametrize(
    ("stored", "state"),
    [
        (data(**{"a": 1, "branch:x": 2, "join:x": 3, "__pregel": 4}), {"a": 1}),
        (data(a=1) | {"blobs": {"b": ["version", 2]}}, {"a": 1, "b": 2}),
        (
            data({"counters_since_delta_snapshot": {"a": 1, "b": 1}}, a=1),
            {"a": 1, "b": "[unreduced]"},
        ),
        (data({}), {}),
        ({"checkpoint": {"other": 1}}, {"other": 1}),
        ({"checkpoint": 5}, 5),
        (ERASED, ERASED),
    ],
)
def test_the_state_is_the_graphs_own_channels(sheet, stored, state):
    sheet.add("checkpoint", checkpoint="c", data=sheet.value(stored)).ask()
    assert last(sheet)["saw"]["state"] == state


def test_the_state_is_the_last_one_saved_before_the_request_in_its_own_graph(sheet):
    def saved(*numbers, **place):
        for number in numbers:
            sheet.add("checkpoint", checkpoint="c", data=data(a=number), **place)
        return [each["saw"]["state"] for each in sheet.decisions()]

    sheet.ask()
    assert saved() == ["[unrecorded]"]
    assert saved(1, 2, 3) == [{"a": 1}]
    sheet.ask().ask(checkpoints={"": "c", "sub": "c", "z": "c"})
    saved(4, ns="sub")
    assert saved(5) == [{"a": 1}, {"a": 3}, {"a": 4}]
    assert sheet.decisions(first_release=True)[0]["saw"]["state"] == {"a": 5}


def hidden(sheet, content):
    """A reference to an erased value, of which this is left."""
    old, left = sheet.value("Old."), sheet.value(content)
    sheet.add("erased", values=[[old["$ref"], left]])
    del sheet.values.bodies[old["$ref"]]
    return old


def patched(sheet, base, **changes):
    return {"$patch": [hidden(sheet, base), changes]}


@pytest.mark.parametrize(
    ("stored", "unproven"),
    [
        (lambda s: s.value(data(a=1)), []),
        (lambda s: data(a=1) | {"blobs": s.value({})}, []),
        (lambda s: data() | {"checkpoint": {"other": 1}}, []),
        (lambda s: ERASED, []),
        (lambda s: data(a=hidden(s, ERASED)), ["saw.state.a"]),
        (lambda s: hidden(s, data(a=ERASED)), ["saw.state.a"]),
        (lambda s: patched(s, {}, **data(a=1)), ["saw.state"]),
        (lambda s: data() | {"checkpoint": patched(s, {}, channel_values={"a": 1})}, ["saw.state"]),
        (lambda s: data() | {"checkpoint": {"channel_values": hidden(s, {})}}, ["saw.state"]),
        (lambda s: data(a=1) | {"blobs": hidden(s, {})}, ["saw.state"]),
    ],
)
def test_a_state_whose_keys_a_remainder_could_have_dropped_is_unproven(sheet, stored, unproven):
    sheet.add("checkpoint", checkpoint="c", data=stored(sheet)).ask()
    hidden(sheet.add("checkpoint", checkpoint="c", data=data()), ERASED)
    assert last(sheet)["unproven"] == unproven


def test_a_state_that_was_not_recorded_has_no_keys_to_lose(sheet):
    hidden(sheet, ERASED)
    assert last(sheet.ask())["unproven"] == []


def test_a_state_that_is_a_stand_in_is_unproven(sheet):
    stored = data({"counters_since_delta_snapshot": {"b": 1}}, a=WITHHELD)
    sheet.add("checkpoint", checkpoint="c", data=(name := sheet.value(stored))).ask()
    (thread := sheet.thread()).withheld.add(name["$ref"])
    state = thread.state(thread.cases["0" * 32][0], False)
    assert state == {"a": Unproven(WITHHELD), "b": Unproven("[unreduced]")}


@pytest.mark.parametrize(
    ("write", "status", "verdict"),
    [
        (lambda s: s.ask(), "waiting", None),
        (lambda s: s.ask().decide("lead"), "decided", "approve"),
        (lambda s: s.ask().decide("lead").note("reopened"), "waiting", None),
        (lambda s: s.ask().note("replaced"), "replaced", None),
        (lambda s: s.ask().note("withdrawn"), "withdrawn", None),
        (lambda s: s.ask(20).passes(), "used", "approve"),
        (lambda s: s.ask(name="other").stop("deny"), "used", "deny"),
        (lambda s: s.ask(name="notify").passes(), "review", None),
        (lambda s: s.ask(name="notify").passes().decide(verdict="reject"), "used", "reject"),
        (lambda s: s.ask(name="notify").note("withdrawn"), "withdrawn", None),
    ],
)
def test_a_decision_has_the_status_and_verdict_of_its_last_rows(sheet, write, status, verdict):
    decision = last(write(sheet))
    assert (decision["status"], decision["verdict"]) == (status, verdict)


def test_a_decision_holds_each_row_about_its_request(sheet):
    sheet.ask(replaces=7).note("refused").note("reopened").passes().note("result", attempt=1)
    decision = last(sheet.note("outcome", attempt=1).stop().note("withdrawn"))
    answered, happened = decision["answered"], decision["happened"]
    [attempt] = happened["attempts"]
    rows = [*answered["refused"], *answered["reopened"], *[*attempt.values()][1:]]
    assert [row["seq"] for row in [*rows, happened["stopped"], happened["closed"]]] == [
        *range(2, 9)
    ]
    assert happened["replaces"] == f"{7:032}"


def test_who_is_barred_is_open_once_an_asker_is_gone(sheet):
    def barred(**options):
        return [each["barred"] for each in last(sheet, **options)["could_stop"]["people"]]

    sheet.ask(by=["finance-deputy", "clerk"])
    assert barred() == barred(first_release=True) == [True, False]
    sheet.ask(by=["clerk", "finance-lead"]).erase("asked_by")
    assert barred() == barred(first_release=True) == [None, True]
    sheet.ask(by=["clerk"]).erase("asked_by", GONE)
    assert barred() == barred(first_release=True) == [None, None]
    sheet.ask(by=["clerk"], history=["why"]).erase("history", GONE)
    assert (barred(), barred(first_release=True)) == ([None, None], [False, False])


@pytest.mark.parametrize("how", ["erase", "withhold"])
def test_each_unproven_leaf_is_listed_by_its_path(sheet, how):
    decision = last(getattr(sheet.ask(more={"email": "a"}), how)("email"))
    assert decision["unproven"] == ["chose.action.email", "could_stop.shown.action.email"]
    assert decision["chose"]["action"]["email"] == (ERASED if how == "erase" else WITHHELD)


@pytest.mark.parametrize(
    ("since", "until", "count"),
    [(None, None, 2), (at(2), at(2), 1), (at(3), None, 1), (None, at(1), 1), (at(4), None, 0)],
)
def test_a_period_holds_the_requests_with_a_row_in_it(sheet, since, until, count):
    assert len([*sheet.ask().passes().ask().thread().within(since, until)]) == count


def test_signatures_holds_a_passkeys_assertion(sheet):
    files = dict(sheet.ask().sign(signature={"format": "webauthn"}).thread().files())
    assert files[f"{0:032}-2.json.webauthn"] == b'{"format":"webauthn"}'
