// A request's page: signing it, and keeping what was typed until it has counted.

import * as correcting from "./correcting.js";
import { canonical, displayedCorrection, displayedRequest, hash, hex, path, salted } from "./digest.js";
import { deleteDraft, loadDraft, saveDraft } from "./drafts.js";
import { forms } from "./forms.js";
import { onRender, pollHeaders, refresh } from "./live.js";
import { assertion, random, send } from "./passkeys.js";

const ALTERED =
  "What this page shows is not the recorded request, so nothing was signed. Turn off page " +
  "translation and reload. If it happens again, tell whoever runs this console.";
const CORRECTED =
  "An approver corrected this request while you had it open, so nothing was signed. Read it " +
  "again, and then give your verdict.";
const REPEATED =
  "You have approved this request already, so this approval was not filed. Someone else must sign.";
const MAX_CHANGES = 100;

const byId = (id) => document.getElementById(id);
const newSalt = () => hex(random(16));
const requestId = () => byId("status")?.dataset.request;
let digestRead; // The digest of the request as the reader came to it.

function saveTyped() {
  const typed = { reason: byId("reason").value, edits: correcting.typedCorrections() };
  const blank = !typed.reason.trim() && !Object.keys(typed.edits).length;
  blank ? deleteDraft(requestId()) : saveDraft(requestId(), typed);
}

function prepare(main) {
  const id = requestId();
  if (!id) return;
  const { filed, tooLate } = byId("status").dataset;
  let draft = loadDraft(id);
  // The receipt can have been filed although its answer never came.
  if (draft?.sent && filed.split(" ").includes(draft.sent)) draft = counted(id, draft.sent);
  const form = main.querySelector("[data-does=sign]");
  if (form) {
    digestRead ??= form.dataset.digest;
    const typedEarly = byId("reason").value && !draft; // Before this script had come.
    byId("reason").value ||= draft?.reason ?? "";
    correcting.fillCorrections(draft?.edits);
    if (typedEarly) saveTyped();
    if (draft) byId("reconsider")?.setAttribute("open", "");
  }
  if (draft && tooLate) showNotCounted(id, draft, tooLate);
}

// `sent` is the digest of the receipt's reason, by which the console finds who "you" are.
function counted(id, sent) {
  deleteDraft(id);
  pollHeaders["X-Signed"] = sent;
  if (byId("reason")) byId("reason").value = "";
  return null;
}

function showNotCounted(id, { reason, edits }, why) {
  const notice = byId("not-counted");
  const add = (tag, textContent, more) =>
    notice.appendChild(Object.assign(document.createElement(tag), { textContent }, more));
  add("strong", "Your verdict did not count.");
  add("p", `${why} This is what you had typed:`);
  const changes = Object.entries(edits).map(([label, text]) => `${label}: ${text}`);
  add("blockquote", [reason, ...changes].join("\n").trim(), { className: "text", dir: "auto" });
  add("button", "Dismiss", { className: "small" }).addEventListener("click", () => {
    deleteDraft(id);
    notice.hidden = true;
    byId("status").focus();
  });
  notice.hidden = false;
  // The reader was at the form, which has just gone, and may be far down the page.
  if (digestRead) queueMicrotask(() => notice.focus());
  digestRead = undefined;
}

// The digest to sign, from what the page shows. With corrections, also the edit that leads to it.
async function toSign(recorded, corrections) {
  try {
    const request = await displayedRequest();
    if (request.digest !== recorded) throw new Error(ALTERED);
    if (!corrections.length) return { id: request.id, digest: request.digest };
    const { digest, edit } = await displayedCorrection(request, newSalt);
    const typed = corrections.map(({ label, value }) => [path(label), value]);
    const shown = edit.changes.map(({ path, value }) => [path, value]);
    if (canonical(typed) !== canonical(shown)) throw new Error(ALTERED);
    return { id: request.id, digest, edit };
  } catch {
    throw new Error(ALTERED);
  }
}

async function signature({ party, keys }, statement) {
  const lines = new Map(JSON.parse(keys).map((line) => [line.split(" ")[1], line]));
  // Browsers refuse a longer list. With none, they offer the passkeys that they have.
  const ids = lines.size <= 64 ? [...lines.keys()] : [];
  const { credential, ...proof } = await assertion(party, await hash(canonical(statement)), ids);
  if (!lines.has(credential)) throw new Error("This passkey is not in the policy.");
  return { format: "webauthn", key: lines.get(credential), ...proof };
}

function checkTyped(form, corrections) {
  // The page refreshes itself, so the fields can have changed just before the button was pressed.
  if (digestRead !== (digestRead = form.dataset.digest)) throw new Error(CORRECTED);
  for (const { input, fault } of corrections.filter((change) => change.fault)) {
    input.focus();
    throw new Error(fault);
  }
  if (corrections.length > MAX_CHANGES) {
    throw new Error(`A correction can change at most ${MAX_CHANGES} fields.`);
  }
  if (!byId("reason").value.trim()) {
    byId("reason").focus();
    throw new Error("Give a reason. It is signed and kept with the decision.");
  }
}

forms.sign = async (form, { value: verdict }) => {
  const corrections = verdict === "approve" ? correcting.corrections() : [];
  checkTyped(form, corrections);
  const reason = { text: byId("reason").value.trim().toWellFormed(), salt: newSalt() };
  const { id, digest, edit } = await toSign(form.dataset.digest, corrections);
  const statement = {
    v: 1,
    request: id,
    digest,
    verdict,
    time: new Date().toISOString().replace("Z", "000Z"),
    reason: await salted(reason.salt, reason.text),
  };
  const receipt = { type: "gated_receipt", statement, reason, edit };
  receipt.signature = await signature(form.dataset, statement);
  saveTyped();
  saveDraft(id, { sent: statement.reason });
  const answer = await send("/receipts", receipt);
  if (answer.headers.get("X-Filed") === "no") {
    deleteDraft(id);
    byId("reason").value = "";
    throw new Error(REPEATED);
  }
  counted(id, statement.reason);
  correcting.undoCorrections();
  digestRead = digest;
  await refresh();
  (byId("own") ?? byId("status")).focus();
};

document.addEventListener("input", ({ target }) => {
  if (!target.closest("[data-does=sign]")) return;
  correcting.showCorrections();
  saveTyped();
});

document.addEventListener("click", ({ target }) => {
  if (target.id !== "undo") return;
  correcting.undoCorrections();
  saveTyped();
  document.querySelector("[data-edits]").focus();
});

onRender(prepare);
