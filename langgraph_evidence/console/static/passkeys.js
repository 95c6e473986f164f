// Asking a passkey to sign, and sending what it made.

export const random = (length) => crypto.getRandomValues(new Uint8Array(length));
export const encode = (bytes) =>
  btoa(String.fromCharCode(...new Uint8Array(bytes)))
    .replaceAll("+", "-")
    .replaceAll("/", "_")
    .replaceAll("=", "");
export const decode = (text) =>
  Uint8Array.from(atob(text.replaceAll("-", "+").replaceAll("_", "/")), (c) => c.charCodeAt(0));

export async function send(path, body = {}) {
  const response = await fetch(document.body.dataset.prefix + path, {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify(body),
  }).catch(() => {
    throw new Error("The console did not answer. Reload the page to see where things stand.");
  });
  if (response.ok) return response;
  // The console answers a script in plain text. Anything else is a proxy's page.
  const plain = response.headers.get("Content-Type")?.startsWith("text/plain");
  const text = plain ? (await response.text()).trim() : "";
  if (!text) throw new Error(`The console did not answer (error ${response.status}). Try again soon.`);
  throw new Error(text[0].toUpperCase() + text.slice(1) + (text.endsWith(".") ? "" : "."));
}

export async function post(path, body) {
  const response = await send(path, body);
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
