// The script of every page.

import { forms } from "./forms.js";
import { keepCurrent, onRender, refresh } from "./live.js";
import { sign } from "./passkeys.js";
import { showLocalTimes } from "./times.js";
import "./enrol.js";
import "./sign-in.js";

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
    document.getElementById("status").focus();
  },
});

onRender(showLocalTimes);
document.documentElement.classList.add("ready");
keepCurrent();
