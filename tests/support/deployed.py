"""nginx with TLS on loopback, set up as docs/reference/console.md says, and Firefox."""

import base64
import os
import socket
import subprocess
from contextlib import contextmanager
from unittest import mock

from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from tests.support import docs
from tests.support.programs import REPOSITORY, missing, need
from tests.support.waiting import eventually

HOST = "approvals.localhost"  # Browsers take it for this machine without asking DNS.
_NGINX = """
daemon off; master_process off; pid nginx.pid; error_log stderr;
events {{}}
http {{
    log_format upstreams $upstream_addr; access_log access.log upstreams;
    {temporary} upstream consoles {{ {servers} }} {server}
}}
"""
_QUIET = {
    "app.normandy.enabled": False,
    "app.update.disabledForTesting": True,
    "browser.newtabpage.enabled": False,
    "browser.region.network.url": "",
    "browser.safebrowsing.downloads.enabled": False,
    "browser.safebrowsing.malware.enabled": False,
    "browser.safebrowsing.phishing.enabled": False,
    "browser.safebrowsing.update.enabled": False,
    "datareporting.healthreport.uploadEnabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "datareporting.usage.uploadEnabled": False,
    "dom.push.connection.enabled": False,
    "extensions.getAddons.cache.enabled": False,
    "extensions.systemAddon.update.enabled": False,
    "extensions.update.enabled": False,
    "media.gmp-manager.updateEnabled": False,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "network.dns.disablePrefetch": True,
    "network.proxy.allow_bypass": False,
    "network.proxy.failover_direct": False,
    "network.trr.mode": 5,
    "services.settings.server": "data:,#remote-settings-dummy/v1",
    "toolkit.telemetry.enabled": False,
}
_PASSKEYS = {
    "security.webauth.webauthn_enable_softtoken": True,
    "security.webauth.webauthn_enable_usbtoken": False,
    "security.webauthn.allow_with_certificate_override": True,  # The test signs its own.
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def is_open(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def nginx(folder, port, consoles):
    """It takes turns between the consoles' ports. Yields a file that lists who answered."""
    program = need("nginx")
    made = ["req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
    made += ["-subj", f"/CN={HOST}", "-addext", f"subjectAltName=DNS:{HOST}"]
    made += ["-keyout", "approvals.key", "-out", "approvals.crt"]
    subprocess.run([need("openssl"), *made], cwd=folder, check=True, capture_output=True)
    page = docs.blocks(REPOSITORY / "docs" / "reference" / "console.md")
    [server] = [block.text for block in page if block.info == "nginx"]
    for documented, here in {
        "listen 443": f"listen 127.0.0.1:{port}",
        "approvals.example.com": HOST,
        "/etc/ssl/": f"{folder}/",
        "127.0.0.1:8000": "consoles",
    }.items():
        assert documented in server
        server = server.replace(documented, here)
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    text = _NGINX.format(
        temporary=" ".join(f"{kind}_temp_path {kind};" for kind in kinds),
        servers=" ".join(f"server 127.0.0.1:{each};" for each in consoles),
        server=server,
    )
    (folder / "nginx.conf").write_text(text)
    with subprocess.Popen([program, "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as process:
        try:
            eventually(lambda: process.poll() is not None or is_open(port))
            assert process.poll() is None
            yield folder / "access.log"
        finally:
            process.kill()


@contextmanager
def firefox(home, passkey):
    """Firefox under Selenium, with this `authenticators.Passkey` on a virtual authenticator."""
    try:
        from selenium import webdriver
        from selenium.webdriver.common import virtual_authenticator as virtual
    except ModuleNotFoundError:
        missing("selenium is not installed")

    # With both paths given, Selenium never runs its manager, which downloads and sends statistics.
    options, program = webdriver.FirefoxOptions(), need("geckodriver")
    options.binary_location, options.accept_insecure_certs = need("firefox-esr"), True
    options.add_argument("-headless")
    own = {"SE_OFFLINE": "true", "SE_AVOID_STATS": "true", "MOZ_REMOTE_SETTINGS_DEVTOOLS": "1"}
    with socket.socket() as nowhere, mock.patch.dict(os.environ, own):
        # Whatever Firefox still asks of the internet ends at this proxy, which takes no connection.
        nowhere.bind(("127.0.0.1", 0))
        proxy = {"network.proxy.type": 1}
        for scheme in ("network.proxy.http", "network.proxy.ssl"):
            proxy |= {scheme: "127.0.0.1", f"{scheme}_port": nowhere.getsockname()[1]}
        for name, value in (_QUIET | _PASSKEYS | proxy).items():
            options.set_preference(name, value)
        service = webdriver.FirefoxService(program, env=os.environ | {"HOME": str(home)})
        with webdriver.Firefox(options, service) as driver:
            driver.implicitly_wait(20)
            abilities = ("has_resident_key", "has_user_verification", "is_user_verified")
            device = virtual.VirtualAuthenticatorOptions(**dict.fromkeys(abilities, True))
            driver.add_virtual_authenticator(device)
            key = passkey.private.private_bytes(Encoding.DER, PrivateFormat.PKCS8, NoEncryption())
            parts = {"credentialId": passkey.credential_id, "privateKey": key, "userHandle": b"1"}
            credential = {name: _unpadded(data) for name, data in parts.items()}
            credential |= {"isResidentCredential": True, "rpId": HOST, "signCount": 0}
            held = {"authenticatorId": driver.virtual_authenticator_id}
            driver.execute("addCredential", credential | held)
            yield driver


def _unpadded(data):
    return base64.urlsafe_b64encode(data).decode().rstrip("=")
