// The digest of a request, worked out from the text on the screen and from nothing that the
// server says about it. It mirrors approval/request.py, and reads what approval/show.py writes.

const SECTIONS = new Map([
  ["Action", "action"],
  ["Context", "context"],
  ["Alternatives", "alternatives"],
  ["Asked by", "asked_by"],
  ["History", "history"],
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

function path(label) {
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

function fields() {
  return [...document.querySelectorAll("#signed section")].flatMap((section) => {
    const name = SECTIONS.get(seen(section.querySelector("h3")));
    return [...section.querySelectorAll("dd")].map((shown) => {
      const place = [name, ...path(seen(shown.previousElementSibling))];
      return salted(shown.dataset.salt, [place, value(shown)]);
    });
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
  const digests = (await Promise.all(fields())).sort();
  return { id: header.id, digest: hex(await hash(canonical({ ...header, fields: digests }))) };
}
