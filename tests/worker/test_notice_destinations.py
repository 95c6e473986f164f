"""Real mail and web servers on loopback that accept, refuse and hang, and the file of secrets."""

import asyncio
import base64
import email
import email.policy
import json
import logging
import socket
import sys
import threading
import traceback
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
import standardwebhooks
from aiosmtpd.controller import Controller

from langgraph_evidence import EvidenceError
from langgraph_evidence.worker import Webhook, Worker
from langgraph_evidence.worker.notice import load, message, notices, senders, settings
from langgraph_evidence.worker.notice.destinations import destinations
from tests.support import cli, exports
from tests.support.backend import TIMEOUT
from tests.support.waiting import eventually

SECRET = "whsec_" + base64.b64encode(b"a secret of thirty-two bytes....").decode()
CONSOLE = "https://approvals.example.com"
MARKUP = "<!channel> @here [pay](http://x.test) *b* _i_ ~s~ `c` <b>&\r\nBcc: a@x.test\u202e"


@pytest.fixture
def web():
    web = SimpleNamespace(status=204, got=[], over=threading.Event())

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            web.got.append((body, dict(self.headers)))
            if web.status == "hang":
                web.over.wait(TIMEOUT)
            else:
                self.send_response(web.status)
                self.send_header("location", "/moved")
                self.end_headers()

        def do_GET(self):
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        web.address = f"127.0.0.1:{server.server_port}/hunter2"
        yield web
        web.over.set()
        server.shutdown()


@pytest.fixture
def mail():
    mail = SimpleNamespace(status="250 OK", got=[], over=False)

    async def handle_DATA(server, session, envelope):
        mail.got.append(envelope)
        hangs = mail.status == "hang"
        while hangs and not mail.over:
            await asyncio.sleep(0.01)
        return "451 Too late" if hangs else mail.status

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    server = Controller(SimpleNamespace(handle_DATA=handle_DATA), "127.0.0.1", port)
    server.start()
    mail.url = f"mailto://127.0.0.1:{port}?from=gate@example.com&to=finance@example.com"
    yield mail
    mail.over = True
    server.stop()


def work(desk, *destinations):
    Worker(desk.graph, notify={"finance": destinations}, console_url=CONSOLE).run_once()
    return [row.destination for row in desk.ledger.rows() if row.kind == "notified"]


def test_each_kind_is_told_with_no_field_of_the_action_and_no_secret_shows(
    desk, web, mail, caplog, tmp_path
):
    caplog.set_level(logging.DEBUG)
    id = desk.ask("order-7", amount=987654321, customer="maria")["request"]["id"]
    hook = Webhook(f"http://{web.address}", SECRET)
    assert sorted(work(desk, hook, mail.url, f"json://{web.address}")) == [
        "json",
        "mailto",
        "webhook",
    ]
    [signed] = [each for each in web.got if "Webhook-Id" in each[1]]
    event = standardwebhooks.Webhook(SECRET).verify(*signed)
    assert (event["id"], event["type"]) == (signed[1]["Webhook-Id"], "waiting")
    letter = email.message_from_bytes(mail.got[0].content, policy=email.policy.default)
    assert letter["subject"] == f"Request {id[:8]} waits for a signature (refund)"
    text = letter.get_body(["plain", "html"]).get_content()
    assert f"{CONSOLE}/requests/{id}" in text
    assert "order-7" in text
    assert not any(field in f"{text} {web.got}" for field in ("maria", "987654321"))
    desk.ledger.export(tmp_path / "export")
    shown = f"{exports.everything(tmp_path / 'export')} {caplog.text} {hook!r}".lower()
    assert not any(secret.lower() in shown for secret in ("hunter2", SECRET[6:]))


@pytest.mark.parametrize(("status", "reply"), [(500, "550 No"), (302, "451 Later"), ("hang",) * 2])
def test_only_what_a_server_accepted_is_recorded(
    desk, web, mail, monkeypatch, caplog, status, reply
):
    desk.ask("t")
    web.status, mail.status = status, reply
    both = Webhook(f"http://{web.address}", SECRET), mail.url
    with monkeypatch.context() as patch:
        if status == "hang":
            patch.setattr(senders, "SECONDS", 0.5)
            patch.setattr(notices, "POLL_SECONDS", 0.02)
        assert work(desk, *both) == []
    assert caplog.text.count("did not reach") == 2
    eventually(lambda: web.got and mail.got)
    if status == "hang":  # The interpreter would not exit while a pool's thread waited.
        stacks = ["".join(traceback.format_stack(top)) for top in sys._current_frames().values()]
        assert {"concurrent" in stack for stack in stacks if "smtplib" in stack} == {False}
    assert "hunter2" not in caplog.text
    web.status, mail.status = 200, "250 OK"
    assert sorted(work(desk, *both)) == ["mailto", "webhook"]
    assert web.got[0][0] == web.got[1][0]


def test_a_threads_id_and_a_gates_name_stay_text(desk, web, mail):
    desk.ask(MARKUP, "pay<i>@all *now*")
    work(desk, mail.url, f"json://{web.address}")
    assert mail.got[0].rcpt_tos == ["finance@example.com"]
    letter = email.message_from_bytes(mail.got[0].content, policy=email.policy.default)
    assert letter["subject"].endswith("(pay%3Ci%3E%40all %2Anow%2A)")
    assert letter["bcc"] is None
    lines = json.loads(web.got[0][0])["message"].splitlines()
    [shown] = [line.removeprefix("Thread: ") for line in lines if "channel" in line]
    assert shown.startswith("%3C%21channel%3E %40here")
    assert set(shown).isdisjoint("<>@[]()*_~`&:./\\\u202e")


def test_ordinary_ids_are_left_readable_and_long_ones_are_cut():
    assert message._inert("send_email für 注文-7") == "send_email für 注文-7"
    assert message._inert("a" * 5000) == "a" * message.MAX_CHARACTERS + "…"


def test_destinations_come_from_a_file_or_else_the_environment(tmp_path, monkeypatch, caplog):
    monkeypatch.delenv(settings.VARIABLE, raising=False)
    assert load(None) is None
    monkeypatch.setenv(settings.VARIABLE, '{ ops = "json://127.0.0.1/a", "*" = [] }')
    assert load(None) == {"ops": ["json://127.0.0.1/a"]}
    text = f'"*" = [{{ url = "https://example.com", secret = "{SECRET}" }}]\r\n'
    (path := tmp_path / "notify.toml").write_text(text, encoding="utf-8-sig")
    assert load(str(path)) == {"*": [Webhook("https://example.com", SECRET)]}
    path.write_text("")
    assert (load(str(path)), caplog.text.count("names no destination")) == (None, 1)


def test_slack_teams_and_mail_are_destinations():
    urls = ["slack://TOKENA/TOKENB/TOKENC/#refunds", "workflows://127.0.0.1:443/flow/signature"]
    found = destinations({"finance": [*urls, "mailtos://127.0.0.1?from=a@example.com"]})
    assert [each.names["finance"] for each in found] == ["slack", "workflows", "mailtos"]


@pytest.mark.parametrize("source", ["file", "environment"])
def test_the_command_tells_its_destinations_and_links_to_the_console(
    desk, web, tmp_path, monkeypatch, source
):
    id = desk.ask("t")["request"]["id"]
    monkeypatch.setitem(sys.modules, "desk_app", SimpleNamespace(graph=desk.graph))
    monkeypatch.setattr(sys, "path", [*sys.path])
    text = f'finance = [{{ url = "http://{web.address}", secret = "{SECRET}" }}]'
    (path := tmp_path / "notify.toml").write_text(text)
    monkeypatch.setenv(settings.VARIABLE, text if source == "environment" else "")
    given = ["--notify", path] if source == "file" else []
    done = cli.run("worker", "desk_app:graph", "--once", "--console-url", CONSOLE, *given)
    assert done.code == 0, done.err
    assert [json.loads(body)["url"] for body, _ in web.got] == [f"{CONSOLE}/requests/{id}"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("\nfinance = [slack://hunter2]", "not valid TOML at line 2"),
        ("[hunter2]\n[hunter2]", "not valid TOML at line 2"),
        ('finance = ["slack://hunter2"]', "destination 1 of role 'finance': Apprise cannot"),
        ('finance = ["https://example.com/hunter2"]', "A webhook needs a url and a secret"),
        ('a = ["json://example.com/hunter2, json://example.com/b"]', "several URLs"),
        ('a = ["mailto://u:hunter2@example.com?to=a@example.com,b@example.com"]', "a URL for each"),
        ('"json://example.com/hunter2" = "finance"', "each key must be a role"),
        ('[notify]\nfinance = ["json://example.com/hunter2"]', "no [headings]"),
        ('a = [{ url = "https://example.com/hunter2" }]', "secret = "),
        ('a = [{ url = "https://example.com", secret = "hunter2!" }]', "must be base64"),
        ('a = [{ url = "https://u:hunter2@example.com", secret = "abcd" }]', "or password"),
    ],
)
def test_a_bad_file_is_refused_without_quoting_it(tmp_path, caplog, text, cause):
    caplog.set_level(logging.DEBUG)
    (path := tmp_path / "notify.toml").write_text(text)
    with pytest.raises(EvidenceError) as caught:
        load(str(path))
    assert cause in str(caught.value)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value)) + caplog.text


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"notify": [print]}, "must map roles to lists"),
        ({"notify": {"finance": [print, 7]}}, "destination 2 of role 'finance'"),
        ({"console_url": "approvals.example.com"}, "console's URL must be like"),
    ],
)
def test_bad_options_are_refused_at_the_start(desk, options, cause):
    with pytest.raises(EvidenceError, match=cause):
        Worker(desk.graph, **options)


def test_a_role_that_nobody_has_is_pointed_out(desk, caplog):
    Worker(desk.graph, notify={"finanse": [print], "finance": [print], "*": [print]})
    assert [record.args for record in caplog.records] == [("finanse",)]
