// Asking a passkey to sign, and sending what it made.

import { canonical, displayedRequest, hash, hex, salted } from "./digest.js";

export const random = (length) => crypto.getRandomValues(new Uint8Array(length));
export const encode = (bytes) =>
  btoa(String.fromCharCode(...new Uint8Array(bytes)))
    .replaceAll("+", "-")
    .replaceAll("/", "_")
    .replaceAll("=", "");
export const decode = (text) =>
  Uint8Array.from(atob(text.replaceAll("-", "+").replaceAll("_", "/")), (c) => c.charCodeAt(0));

export async function post(path, body = {}) {
  const response = await fetch(document.body.dataset.prefix + path, {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify(body),
  }).catch(() => {
    throw new Error("The console did not answer. Reload the page to see where things stand.");
  });
  if (!response.ok) throw new Error(await response.text());
  return response.status === 204 ? null : response.json();
}

export async function assertion(rpId, challenge, ids = []) {
  const allowCredentials = ids.map((id) => ({ type: "public-key", id: decode(id) }));
  const { id, response } = await navigator.credentials.get({
    publicKey: { rpId, challenge, allowCredentials, userVerification: "required" },
  });
  return {
    credential: id,
    authenticator_data: encode(response.authenticatorData),
    client_data_json: encode(response.clientDataJSON),
    signature: encode(response.signature),
  };
}

export async function sign({ party, digest, keys }, verdict, text) {
  const shown = await displayedRequest().catch(() => null);
  if (shown?.digest !== digest) {
    throw new Error(
      "What this page shows is not the recorded request, so nothing was signed. Turn off page " +
        "translation and reload. If it happens again, tell whoever runs this console.",
    );
  }
  const reason = { text: text.toWellFormed(), salt: hex(random(16)) };
  const statement = {
    v: 1,
    request: shown.id,
    digest: shown.digest,
    verdict,
    time: new Date().toISOString().replace("Z", "000Z"),
    reason: await salted(reason.salt, reason.text),
  };
  const lines = new Map(JSON.parse(keys).map((line) => [line.split(" ")[1], line]));
  // Browsers refuse a longer list. With none, they offer the passkeys that they have.
  const ids = lines.size <= 64 ? [...lines.keys()] : [];
  const { credential, ...proof } = await assertion(party, await hash(canonical(statement)), ids);
  if (!lines.has(credential)) throw new Error("This passkey is not in the policy.");
  const signature = { format: "webauthn", key: lines.get(credential), ...proof };
  await post("/receipts", { type: "gated_receipt", statement, reason, signature });
}
