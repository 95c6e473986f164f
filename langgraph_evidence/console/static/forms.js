// Forms that a script sends. `data-does` names the handler, and its error is shown in the form.

const NO_PASSKEY =
  "No passkey answered, so nothing was signed. It was cancelled, did not verify you with a PIN " +
  "or biometric, or is not in the policy.";

export const forms = {};
let busy = false;
export const isBusy = () => busy;

// Our own errors are sentences already. The browser's are not.
function inWords({ name, message }) {
  if (name === "Error") return message;
  if (name === "NotAllowedError" || name === "AbortError") return NO_PASSKEY;
  if (!window.PublicKeyCredential) return "This browser cannot use passkeys here. Try another.";
  return `This browser could not do that (${message}). Reload the page, or try another browser.`;
}

document.addEventListener("submit", async (event) => {
  const form = event.target;
  if (!form.dataset.does) return;
  event.preventDefault();
  if (busy) return;
  const error = form.querySelector(".error");
  error.textContent = "";
  form.ariaBusy = busy = true;
  try {
    await forms[form.dataset.does](form, event.submitter);
  } catch (failure) {
    error.textContent = inWords(failure);
  } finally {
    form.ariaBusy = busy = false;
  }
});
