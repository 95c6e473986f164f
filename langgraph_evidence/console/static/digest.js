// The digest of a request, worked out from the text on the screen and from nothing that the
// server says about it. It mirrors approval/request.py, and reads what approval/show.py writes.

import { exactly } from "./times.js";

const SECTIONS = new Map([
  ["Action", "action"],
  ["Context", "context"],
  ["Alternatives", "alternatives"],
  ["Asked by", "asked_by"],
  ["History", "history"],
]);
// The same table as in console/signed_fields.py.
const EVENTS = new Map([
  ["The action changed", "action_changed"],
  ["The rule changed", "rule_changed"],
  ["A request ran out of time", "expired"],
  ["The same action ran", "ran"],
  ["The same action may have run", "in_doubt"],
  ["An approver corrected the action", "corrected"],
  ["A correction could not be used", "not_editable"],
  ["A signature no longer counted", "not_authorized"],
  ["A request was rejected", "reject"],
  ["A request was sent back for changes", "request_changes"],
  ["A request counts toward a limit", "counted"],
  ["This action is over a limit", "over_limit"],
]);
const NAMED = ["name", "thread", "rule.name", "rule.quorum"];
const STEP = /(?:^|\.)([A-Za-z_][\w-]*)|\[(0|[1-9]\d*|"(?:[^"\\]|\\.)*")\]/gy;

// RFC 8785 is JSON.stringify with keys sorted by UTF-16 code unit.
export function canonical(value) {
  if (Array.isArray(value)) return `[${value.map(canonical)}]`;
  if (value === null || typeof value !== "object") return JSON.stringify(value);
  const member = (key) => `${JSON.stringify(key)}:${canonical(value[key])}`;
  return `{${Object.keys(value).sort().map(member)}}`;
}

export const hex = (bytes) =>
  Array.from(new Uint8Array(bytes), (byte) => byte.toString(16).padStart(2, "0")).join("");
export const hash = (text) => crypto.subtle.digest("SHA-256", new TextEncoder().encode(text));
export const salted = async (salt, value) => hex(await hash(salt + canonical(value)));

function check(holds) {
  if (!holds) throw new Error("the page does not show its request");
}

// innerText leaves out what is hidden inside an element, but not an element that is hidden whole.
function seen(element) {
  check(element.checkVisibility({ opacityProperty: true, visibilityProperty: true }));
  return element.innerText;
}

export function path(label) {
  const item = label.match(/^#([1-9]\d*) ?(.*)$/s);
  if (item) return [item[1] - 1, ...path(item[2])];
  const steps = [...label.matchAll(STEP)];
  check(steps.map((step) => step[0]).join("") === label);
  return steps.map((step) => step[1] ?? JSON.parse(step[2]));
}

function value(element) {
  const text = seen(element);
  if (text === "None" && ["null", "[]", "{}"].includes(element.dataset.none)) {
    return JSON.parse(element.dataset.none);
  }
  const parsed = JSON.parse(text);
  // 400.00000000000001 parses to 400, but does not read as it.
  check(typeof parsed === "string" || canonical(parsed) === text);
  return parsed;
}

// History is told in words. A time and an id are shown shorter than they are signed, so their whole
// values come from attributes, and what is shown must follow from those.
const TOLD = {
  what: (element) => EVENTS.get(seen(element)),
  detail: value,
  time: (element) => seen(element) === exactly(element.dateTime) && element.dateTime,
  request: (element) => seen(element) === element.title.slice(0, 8) && element.title,
};

function fields() {
  return [...document.querySelectorAll("#signed section")].flatMap((section) => {
    const name = SECTIONS.get(seen(section.querySelector("h3")));
    const listed = [...section.querySelectorAll("dd")].map((shown) => ({
      place: [name, ...path(seen(shown.previousElementSibling))],
      value: value(shown),
      salt: shown.dataset.salt,
    }));
    const told = [...section.querySelectorAll("li")].flatMap((event, number) =>
      Object.entries(TOLD).map(([key, read]) => {
        const shown = event.querySelector(`[data-event="${key}"]`);
        return { place: [name, number, key], value: read(shown), salt: shown.dataset.salt };
      }),
    );
    return [...listed, ...told];
  });
}

// Every key of the signed scope must be shown once, and no other.
function checkScope(scope) {
  const shown = [...document.querySelectorAll("#scope dd")].map((one) =>
    canonical([...path(seen(one.previousElementSibling)), value(one)]),
  );
  check(canonical(shown.sort()) === canonical(Object.entries(scope).map(canonical).sort()));
}

export async function displayedRequest() {
  const header = JSON.parse(document.getElementById("header").textContent);
  for (const name of NAMED) {
    const text = seen(document.querySelector(`[data-header="${name}"]`));
    const signed = name.split(".").reduce((part, key) => part[key], header);
    check(JSON.parse(`"${text.replaceAll('"', '\\"')}"`) === String(signed));
  }
  checkScope(header.scope ?? {});
  const shown = fields();
  return { id: header.id, digest: await digestOf(header, shown), header, fields: shown };
}

async function digestOf(header, fields) {
  const digests = fields.map(({ place, value, salt }) => salted(salt, [place, value]));
  return hex(await hash(canonical({ ...header, fields: (await Promise.all(digests)).sort() })));
}

// The request as the table of old and new values corrects it, and the edit that says so. It mirrors
// approval/correction.py. Each old value must be the one that the request has.
export async function displayedCorrection(request, newSalt) {
  const fields = new Map(request.fields.map((field) => [canonical(field.place), field]));
  const changes = [...document.querySelectorAll("#your-correction tbody tr")].map((row) => {
    const [label, was, now] = row.cells;
    const change = { path: path(seen(label)), value: value(now), salt: newSalt() };
    const place = ["action", ...change.path];
    check(canonical(fields.get(canonical(place)).value) === canonical(value(was)));
    fields.set(canonical(place), { place, value: change.value, salt: change.salt });
    return change;
  });
  const digest = await digestOf({ ...request.header, corrects: request.digest }, [...fields.values()]);
  return { digest, edit: { digest: request.digest, changes } };
}
