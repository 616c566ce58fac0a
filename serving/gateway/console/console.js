// Asks for a key where the gateway wants one, and keeps the page up to date.
import { clearChat, offerModels } from "./chat.js";
import { forgetFleet, showFleet } from "./fleet.js";
import { KEY, ask, byId } from "./page.js";
import { showUsage } from "./usage.js";

const USAGE_MILLISECONDS = 10_000;
const main = document.querySelector("main");
let usageDue = 0, usageProblem = "";

function askForKey(problem) {
  sessionStorage.removeItem(KEY);
  clearChat();
  forgetFleet();
  for (const id of ["by-key", "by-model", "usage-note"]) byId(id).replaceChildren();
  main.hidden = byId("forget").hidden = byId("problems").hidden = true;
  byId("sign-in").hidden = false;
  byId("key-problem").textContent = problem;
  byId("key").focus();
}

function report(...problems) {
  byId("problems").textContent = problems.filter(Boolean).join("\n");
  byId("problems").hidden = !byId("problems").textContent;
}

function refreshUsage() {
  usageDue = performance.now() + USAGE_MILLISECONDS;
  showUsage().then(() => (usageProblem = ""), (error) => (usageProblem = error.message));
}

async function refresh() {
  const key = sessionStorage.getItem(KEY);
  try {
    const status = await (await ask("status", { signal: AbortSignal.timeout(10_000) })).json();
    if (key !== sessionStorage.getItem(KEY)) return;
    main.hidden = false;
    byId("forget").hidden = !key;
    showFleet(status.models);
    offerModels(status.models);
    if (performance.now() >= usageDue) refreshUsage();
    report(
      status.config_error && `The last change was refused, and the old settings still apply: ${status.config_error}`,
      status.store_error && `The store is down, so limits are this gateway's own and usage waits: ${status.store_error}`,
      status.store_warning,
      usageProblem,
    );
  } catch (error) {
    if (error.status === 401) askForKey(key ? error.message : "");
    else report(`The gateway does not answer: ${error.message}`);
  }
}

byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  const key = byId("key").value.trim();
  byId("key").value = "";
  if (!/^[!-~]+$/.test(key)) return askForKey("A key is printable ASCII with no spaces.");
  sessionStorage.setItem(KEY, key);
  byId("sign-in").hidden = true;
  usageDue = 0;
  usageProblem = "";
});
byId("forget").addEventListener("click", () => askForKey(""));
byId("span").addEventListener("change", refreshUsage);

for (;;) {
  if (byId("sign-in").hidden) await refresh();
  await new Promise((wake) => setTimeout(wake, byId("sign-in").hidden ? 1000 : 100));
}
