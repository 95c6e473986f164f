// What someone has typed for a request and not yet signed, kept in this browser.
//
// It can be personal. So a draft is deleted a day after its last change, and when another person
// signs in here. Every page of the console sees to both.

const DAY_MS = 24 * 60 * 60 * 1000;
const START = `evidence-draft ${document.body.dataset.prefix} `;
const { person } = document.body.dataset;
const unstored = new Map(); // For a browser that refuses storage, or has no room left.

function stored(key) {
  try {
    return JSON.parse(localStorage.getItem(key));
  } catch {
    return null;
  }
}

function remove(key) {
  unstored.delete(key);
  try {
    localStorage.removeItem(key);
  } catch {} // Then nothing was stored either.
}

const isFresh = (draft) => Math.abs(Date.now() - draft?.saved) < DAY_MS;

export function loadDraft(request) {
  const draft = unstored.get(START + request) ?? stored(START + request);
  return isFresh(draft) && draft.person === person ? draft : null;
}

export function saveDraft(request, parts) {
  const draft = { ...loadDraft(request), ...parts, person, saved: Date.now() };
  try {
    localStorage.setItem(START + request, JSON.stringify(draft));
    unstored.delete(START + request);
  } catch {
    unstored.set(START + request, draft);
  }
}

export const deleteDraft = (request) => remove(START + request);

// The page for signing in has no person. It must leave alone the draft of whoever returns.
try {
  for (const key of Object.keys(localStorage).filter((key) => key.startsWith(START))) {
    const draft = stored(key);
    if (!isFresh(draft) || (person && draft.person !== person)) remove(key);
  }
} catch {} // This browser refuses storage.
