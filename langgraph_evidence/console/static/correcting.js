// The fields in which an approver corrects an action, and the table of old and new beside them.

import { canonical } from "./digest.js";

const NUMBER = /^(-?)0*([0-9]{1,30}?)(?:\.(?=[0-9])([0-9]{0,30}?)0*)?$/;
// What approval/show.py escapes, and anything else that Unicode says a font may leave out.
const UNSEEN = /(?! )([\p{C}\p{Z}\p{Default_Ignorable_Code_Point}\u2800\ufffc\u{16fe4}\u{1d159}])/u;

const inputs = () => [...document.querySelectorAll("[data-edits]")];
const originals = new WeakMap(); // For each input: its field as it is signed, and as it is typed.

// Gives each new input its field's value, or else what was `typed` for that field before.
export function fillCorrections(typed = {}) {
  const labels = document.querySelectorAll("#signed .action dt");
  const signed = new Map([...labels].map((one) => [one.textContent, one.nextElementSibling]));
  for (const input of inputs().filter((input) => !originals.has(input))) {
    const label = input.dataset.edits;
    const value = JSON.parse(signed.get(label).textContent);
    input.value = value;
    // An input changes some texts, such as those with \r. That must not count as a correction.
    originals.set(input, { value, text: input.value });
    if (Object.hasOwn(typed, label)) input.value = typed[label];
  }
  showCorrections();
}

const touched = () =>
  inputs().filter((input) => originals.has(input) && input.value !== originals.get(input).text);

export const typedCorrections = () =>
  Object.fromEntries(touched().map((input) => [input.dataset.edits, input.value]));

export function undoCorrections() {
  for (const input of touched()) input.value = originals.get(input).text;
  showCorrections();
}

// A value of the field's own kind, or a sentence that says why the text is none.
function read({ value: text, dataset: { kind, edits } }) {
  if (kind === "text") return { value: text.toWellFormed() };
  if (kind === "boolean") return { value: text === "true" };
  const [found, sign, whole, fraction] = text.trim().match(NUMBER) ?? [];
  const fault = (words) => ({ fault: `The field ${edits} ${words}.` });
  if (!found) return fault(`needs a number, such as 1250${kind === "whole" ? "" : " or 12.5"}`);
  if (fraction && kind === "whole") return fault("needs a whole number");
  const digits = fraction ? `${whole}.${fraction}` : whole;
  const size = Number(digits);
  const spelt = size.toLocaleString("en-US", { useGrouping: false, maximumSignificantDigits: 21 });
  if (spelt !== digits || size > Number.MAX_SAFE_INTEGER) {
    return fault("has too many digits to be signed exactly");
  }
  return { value: sign && size ? -size : size };
}

export function corrections() {
  return touched()
    .map((input) => ({ input, label: input.dataset.edits, was: originals.get(input).value, ...read(input) }))
    .filter(({ was, value, fault }) => fault || canonical(was) !== canonical(value));
}

export function showCorrections() {
  const notice = document.getElementById("your-correction");
  if (!notice) return;
  const changes = corrections();
  const table = notice.querySelector("tbody");
  table.replaceChildren();
  for (const input of inputs()) input.ariaInvalid = null;
  for (const { input, label, was, value, fault } of changes) {
    const row = table.insertRow();
    row.insertCell().textContent = label;
    row.insertCell().append(spelt("del", was));
    row.insertCell().append(fault ?? spelt("ins", value));
    if (fault) input.ariaInvalid = "true";
  }
  notice.hidden = !changes.length;
  document.querySelector("[data-needs-correction]")?.toggleAttribute("hidden", !changes.length);
}

// A value as JSON, with a marked escape for each character that cannot be seen.
function spelt(tag, value) {
  const element = document.createElement(tag);
  for (const [at, part] of canonical(value).split(UNSEEN).entries()) {
    const span = element.appendChild(document.createElement("span"));
    const escape = (unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, "0")}`;
    span.textContent = at % 2 ? part.split("").map(escape).join("") : part;
    span.className = at % 2 ? "unseen" : "";
  }
  return element;
}
