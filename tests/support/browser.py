"""Chromium under Playwright, with a virtual authenticator."""

import base64
from contextlib import contextmanager

from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from playwright.sync_api import sync_playwright

from tests.support.programs import need

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
# Open pages look for news five times as often.
_HURRY = "{ const wait = setTimeout; window.setTimeout = (then, ms) => wait(then, ms / 5) }"


@contextmanager
def launched():
    program = need("chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=FLAGS)
        yield browser
        browser.close()


class Tab:
    def __init__(self, context):
        self.page, self.faults = context.new_page(), []
        self.page.set_default_timeout(20_000)
        self.page.add_init_script(_HURRY)
        self.page.on("pageerror", lambda error: self.faults.append(str(error)))
        self.page.on("console", self._told)
        self._cdp = context.new_cdp_session(self.page)
        self._cdp.send("WebAuthn.enable")
        options = {"protocol": "ctap2", "transport": "internal", "hasResidentKey": True}
        options |= {"hasUserVerification": True, "isUserVerified": True}
        self._id = self._cdp.send("WebAuthn.addVirtualAuthenticator", {"options": options})

    def _told(self, message):
        if "Content Security Policy" in message.text:
            self.faults.append(message.text)

    def authenticator(self, command, **params):
        return self._cdp.send(f"WebAuthn.{command}", self._id | params)

    def move_to(self, zone):
        """Put the reader in this time zone."""
        self._cdp.send("Emulation.setTimezoneOverride", {"timezoneId": zone})

    def hold(self, passkey):
        """Make this `authenticators.Passkey` the only one on the device."""
        private = passkey.private.private_bytes(Encoding.DER, PrivateFormat.PKCS8, NoEncryption())
        binary = {"credentialId": passkey.credential_id, "privateKey": private, "userHandle": b"1"}
        credential = {name: base64.b64encode(data).decode() for name, data in binary.items()}
        credential |= {"isResidentCredential": True, "rpId": passkey.relying_party, "signCount": 0}
        self.authenticator("clearCredentials")
        self.authenticator("addCredential", credential=credential)

    @property
    def signatures_made(self):
        return sum(one["signCount"] for one in self.authenticator("getCredentials")["credentials"])

    def press(self, name):
        self.page.get_by_role("button", name=name, exact=True).click()

    def decide(self, button="Approve", reason="Matches the return."):
        self.page.get_by_label("Reason").fill(reason)
        self.press(button)

    def shows(self, text, within="main"):
        self.page.locator(within).get_by_text(text).first.wait_for()

    def text(self, within="main"):
        return self.page.locator(within).inner_text()
