// Asks for an API key if the gateway needs one, and polls for status and usage.
import { clearChat, setModelOptions } from "./chat.js";
import { clearHistory, showFleet } from "./fleet.js";
import { KEY_STORAGE_NAME, callGateway, byId } from "./page.js";
import { showUsage } from "./usage.js";

const USAGE_MILLISECONDS = 10_000;
const main = document.querySelector("main");
let usageDue = 0, usageProblem = "";

function askForKey(problem) {
  sessionStorage.removeItem(KEY_STORAGE_NAME);
  clearChat();
  clearHistory();
  for (const id of ["by-key", "by-model", "usage-note"]) byId(id).replaceChildren();
  main.hidden = byId("forget").hidden = byId("problems").hidden = true;
  byId("sign-in").hidden = false;
  byId("key-problem").textContent = problem;
  byId("key").focus();
}

function showProblems(...problems) {
  byId("problems").textContent = problems.filter(Boolean).join("\n");
  byId("problems").hidden = !byId("problems").textContent;
}

function refreshUsage() {
  usageDue = performance.now() + USAGE_MILLISECONDS;
  showUsage().then(() => (usageProblem = ""), (error) => (usageProblem = error.message));
}

async function refresh() {
  const key = sessionStorage.getItem(KEY_STORAGE_NAME);
  try {
    const status = await (await callGateway("status", { signal: AbortSignal.timeout(10_000) })).json();
    if (key !== sessionStorage.getItem(KEY_STORAGE_NAME)) return;
    main.hidden = false;
    byId("forget").hidden = !key;
    showFleet(status.models);
    setModelOptions(status.models);
    if (performance.now() >= usageDue) refreshUsage();
    showProblems(
      status.config_error && `The last config change was rejected, and the old settings still apply: ${status.config_error}`,
      status.store_error && `The store is down, so limits apply per gateway and usage is buffered: ${status.store_error}`,
      status.store_warning,
      usageProblem,
    );
  } catch (error) {
    if (error.status === 401) askForKey(key ? error.message : "");
    else showProblems(`The gateway does not respond: ${error.message}`);
  }
}

byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  const key = byId("key").value.trim();
  byId("key").value = "";
  if (!/^[!-~]+$/.test(key)) return askForKey("A key is printable ASCII with no spaces.");
  sessionStorage.setItem(KEY_STORAGE_NAME, key);
  byId("sign-in").hidden = true;
  usageDue = 0;
  usageProblem = "";
});
byId("forget").addEventListener("click", () => askForKey(""));
byId("span").addEventListener("change", refreshUsage);

for (;;) {
  if (byId("sign-in").hidden) await refresh();
  await new Promise((resolve) => setTimeout(resolve, byId("sign-in").hidden ? 1000 : 100));
}
