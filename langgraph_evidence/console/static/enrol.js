// Making a passkey. The tab keeps what was typed, made and answered, so a reload loses none of it.

import { forms } from "./forms.js";
import { encode, post, random } from "./passkeys.js";

const ALGORITHMS = [-7, -8, -257]; // ES256, Ed25519, RS256
const byId = (id) => document.getElementById(id);
const form = byId("enrol");
const place = `enrol ${document.body.dataset.prefix} ${form?.dataset.person}`;
let kept = {};

function keep(now) {
  kept = now;
  try {
    sessionStorage.setItem(place, JSON.stringify(kept));
  } catch {} // The browser can forbid storage, and enrolling works without it.
}

function typed() {
  const data = new FormData(form);
  return { person: data.get("person"), name: data.get("name") ?? "", roles: data.getAll("roles") };
}

async function make(person) {
  const { id, response } = await navigator.credentials.create({
    publicKey: {
      rp: { id: form.dataset.party, name: "Approvals" },
      // A random handle, so that a new passkey never overwrites one that is enrolled.
      user: { id: random(16), name: person, displayName: person },
      challenge: random(16),
      pubKeyCredParams: ALGORITHMS.map((alg) => ({ type: "public-key", alg })),
      authenticatorSelection: { residentKey: "required", userVerification: "required" },
    },
  });
  return { credential: id, public_key: encode(response.getPublicKey()) };
}

function show(steps) {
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
}

function restore() {
  try {
    kept = JSON.parse(sessionStorage.getItem(place)) ?? {};
  } catch {}
  if (kept.steps) return show(kept.steps);
  for (const input of kept.typed ? form.querySelectorAll("input") : []) {
    if (input.type === "checkbox") input.checked = kept.typed.roles.includes(input.value);
    else input.value = kept.typed[input.name];
  }
  if (kept.passkey) form.querySelector("button").textContent = "Send the passkey that you made";
}

Object.assign(forms, {
  async enrol() {
    const given = typed();
    if (form.elements.roles && !given.roles.length) throw new Error("Choose at least one role.");
    // If it cannot be sent, the next try sends this passkey and makes no other.
    keep({ typed: given, passkey: kept.passkey ?? (await make(given.person.trim())) });
    const steps = await post("/enrol", { ...given, ...kept.passkey });
    keep(steps.length ? { steps } : {});
    if (steps.length) show(steps);
    else location.reload();
  },
  "enrol-again"() {
    keep({});
    location.reload();
  },
  async copy(step, button) {
    await navigator.clipboard.writeText(step.querySelector("pre").textContent);
    button.textContent = "Copied";
  },
});

if (form) {
  restore();
  form.addEventListener("input", () => keep({ ...kept, typed: typed() }));
}
