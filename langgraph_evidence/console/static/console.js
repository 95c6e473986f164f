// The script of every page.

import { keepCurrent, onRender } from "./live.js";
import { showLocalTimes } from "./times.js";
import "./enrol.js";
import "./sign-in.js";
import "./signing.js";

onRender(showLocalTimes);
document.documentElement.classList.add("ready");
keepCurrent();
