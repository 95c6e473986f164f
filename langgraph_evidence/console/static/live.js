// A page whose <main> has `data-live` keeps itself current, without disturbing whoever uses it.

import { isBusy } from "./forms.js";

const POLL_MS = 2000;
const KEPT = ":is(input, select, textarea, .error)[id]";

const byId = (id) => document.getElementById(id);
const kept = new Map(); // What was typed outlives a spell in which its form is not on the page.
const preparers = [];
export const pollHeaders = {};
let rendered = document.querySelector("main").innerHTML;
let composing = false;

addEventListener("compositionstart", () => (composing = true));
addEventListener("compositionend", () => (composing = false));

// Calls `prepare` with <main> now, and again whenever that has been replaced.
export function onRender(prepare) {
  preparers.push(prepare);
  prepare(document.querySelector("main"));
}

// Unlike DOMParser, this gives a document without passing markup through a script.
function load(stamp) {
  return new Promise((resolve) => {
    const request = new XMLHttpRequest();
    request.open("GET", location.href);
    for (const header of Object.entries({ ...pollHeaders, "X-Seen": stamp })) {
      request.setRequestHeader(...header);
    }
    request.responseType = "document";
    request.overrideMimeType("text/html"); // Or an empty answer is parsed as broken XML.
    request.timeout = 15000;
    request.onloadend = () => resolve(request);
    request.send();
  });
}

export async function refresh(wanted = () => true) {
  const old = document.querySelector("main");
  const { status, response } = await load(old.dataset.live);
  const answer = response?.querySelector("main#main"); // A proxy's error page has none.
  if (status === 401 || (answer && [403, 404, 503].includes(status))) return location.reload();
  // Someone else has signed in, in another tab. They must not inherit what was typed here.
  if (answer && status === 200 && response.body.dataset.person !== document.body.dataset.person) {
    return location.reload();
  }
  byId("offline").hidden = status === 204 || (status === 200 && Boolean(answer));
  if (status !== 200 || !answer || !old.isConnected || !wanted()) return;
  const fresh = document.importNode(answer, true);
  old.dataset.live = fresh.dataset.live ?? "";
  if (rendered === (rendered = fresh.innerHTML)) return;
  document.title = response.title;
  replace(old, fresh);
}

function replace(old, fresh) {
  const restoreFocus = rememberFocus(old);
  old.replaceWith(fresh);
  for (const element of old.querySelectorAll(KEPT)) kept.set(element.id, element);
  for (const [id, element] of kept) keep(element, byId(id));
  for (const { id, open } of old.querySelectorAll("details[id]")) byId(id)?.toggleAttribute("open", open);
  for (const prepare of preparers) prepare(fresh);
  restoreFocus(fresh);
}

// Puts the element that the reader has used in the place of its new twin.
function keep(element, twin) {
  if (!twin || twin === element) return;
  if (element instanceof HTMLSelectElement) {
    const [chosen] = element.selectedOptions;
    const offered = [...twin.options].some((option) => option.value === chosen?.value);
    element.replaceChildren(...twin.children, ...(chosen && !offered ? [chosen] : []));
    if (chosen) element.value = chosen.value;
  }
  twin.replaceWith(element);
}

// A link or a button seldom has an id, so it is found again by where it leads or what it says.
function rememberFocus(old) {
  const focused = document.activeElement;
  if (!old.contains(focused)) return () => {};
  const { selectionStart, selectionEnd, selectionDirection, scrollTop } = focused;
  const name = (element) => element.id || (element.getAttribute("href") ?? element.textContent);
  const alike = (main) =>
    [main, ...main.querySelectorAll("*")].filter(
      (element) => element.tagName === focused.tagName && name(element) === name(focused),
    );
  const position = alike(old).indexOf(focused);
  return (fresh) => {
    const twin = alike(fresh)[position];
    twin?.focus({ preventScroll: true });
    if (twin !== focused || selectionStart == null) return;
    twin.setSelectionRange(selectionStart, selectionEnd, selectionDirection);
    twin.scrollTop = scrollTop;
  };
}

// Replacing the page would close an open list of options, or break off a half-composed character.
function isInUse() {
  const choosing = CSS.supports("selector(:open)") && document.querySelector("select:open");
  return isBusy() || composing || Boolean(choosing);
}

export async function keepCurrent() {
  while (document.querySelector("main").dataset.live) {
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
    if (!isInUse() && !document.hidden) await refresh(() => !isInUse());
  }
}
