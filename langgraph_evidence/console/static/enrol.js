// Making a passkey.

import { forms } from "./forms.js";
import { encode, post, random } from "./passkeys.js";

const ALGORITHMS = [-7, -8, -257]; // ES256, Ed25519, RS256
const byId = (id) => document.getElementById(id);

async function enrol(party, person) {
  const { id, response } = await navigator.credentials.create({
    publicKey: {
      rp: { id: party, name: "Approvals" },
      // A random handle, so that a new passkey never overwrites one that is in the policy.
      user: { id: random(16), name: person, displayName: person },
      challenge: random(16),
      pubKeyCredParams: ALGORITHMS.map((alg) => ({ type: "public-key", alg })),
      authenticatorSelection: { residentKey: "required", userVerification: "required" },
    },
  });
  return post("/enrol", { person, credential: id, public_key: encode(response.getPublicKey()) });
}

Object.assign(forms, {
  async enrol(form) {
    const steps = await enrol(form.dataset.party, form.elements.person.value.trim());
    for (const { say, lines } of steps) {
      const step = byId("step").content.cloneNode(true);
      step.querySelector("p").textContent = say;
      step.querySelector("pre").textContent = lines;
      step.querySelector("div").hidden = !lines;
      byId("steps").append(step);
    }
    form.hidden = true;
    byId("enrolled").hidden = false;
    byId("enrolled").focus();
  },
  async copy(form, button) {
    await navigator.clipboard.writeText(form.querySelector("pre").textContent);
    button.textContent = "Copied";
  },
});
