// Signing a request, and pages that keep themselves current.

import { forms, isBusy } from "./forms.js";
import { sign } from "./passkeys.js";
import "./enrol.js";
import "./sign-in.js";

const POLL_MS = 2000;

const byId = (id) => document.getElementById(id);
const kept = new Map(); // A typed reason outlives a spell in which nobody can sign.
let rendered = document.querySelector("main").innerHTML;

Object.assign(forms, {
  async sign(form, button) {
    const reason = form.elements.reason;
    if (!reason.value.trim()) {
      reason.focus();
      throw new Error("Give a reason. It is signed and kept with the decision.");
    }
    await sign(form.dataset, button.value, reason.value.trim());
    reason.value = "";
    await refresh();
    byId("status").focus();
  },
});

document.documentElement.classList.add("ready");

// Unlike DOMParser, this gives a document without passing markup through a script.
function load(stamp) {
  return new Promise((resolve) => {
    const request = new XMLHttpRequest();
    request.open("GET", location.href);
    request.setRequestHeader("X-Seen", stamp);
    request.responseType = "document";
    request.overrideMimeType("text/html"); // Or an empty answer is parsed as broken XML.
    request.timeout = 15000;
    request.onloadend = () => resolve(request);
    request.send();
  });
}

// A request's fields never change at its address, so nothing is swapped under someone who signs.
async function refresh(wanted = () => true) {
  const old = document.querySelector("main");
  const { status, response } = await load(old.dataset.live);
  if (status === 401 || status === 503) return location.reload();
  byId("offline").hidden = status === 200 || status === 204;
  if (status !== 200 || !old.isConnected || !wanted()) return;
  const fresh = document.importNode(response.querySelector("main"), true);
  old.dataset.live = fresh.dataset.live;
  if (rendered === (rendered = fresh.innerHTML)) return;
  const focused = document.activeElement.id;
  old.replaceWith(fresh);
  document.title = response.title;
  for (const element of old.querySelectorAll("textarea, .error[id]")) kept.set(element.id, element);
  for (const [id, element] of kept) byId(id)?.replaceWith(element);
  for (const { id } of old.querySelectorAll("details[id][open]")) byId(id)?.setAttribute("open", "");
  byId(focused)?.focus({ preventScroll: true });
}

while (document.querySelector("main").dataset.live) {
  await new Promise((resolve) => setTimeout(resolve, POLL_MS));
  if (!isBusy() && !document.hidden) await refresh(() => !isBusy());
}
