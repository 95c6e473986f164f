// Signing in with a passkey, and out.

import { forms } from "./forms.js";
import { assertion, decode, post } from "./passkeys.js";

async function signIn() {
  const { party, challenge } = await post("/sign-in/challenge");
  const bytes = decode(challenge);
  if (bytes.length === 32) throw new Error("This challenge could be an approval; it was refused.");
  await post("/sign-in", { challenge, ...(await assertion(party, bytes)) });
}

Object.assign(forms, {
  "sign-in": () => signIn().then(() => location.reload()),
  "sign-out": () => post("/sign-out").then(() => location.reload()),
});
