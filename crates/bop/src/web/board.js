// Keeps a page in step with the board. The server makes all the markup, and this only swaps it in.

let version = document.body.dataset.version;
/** @type {EventSource | undefined} */
let changes;
/** @type {number | undefined} */
let toastTimer;
let updates = Promise.resolve();
let isRefreshDue = false;

/** @param {string} id */
const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/** @param {string} text */
function toast(text) {
  byId("toast").textContent = text;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => byId("toast").replaceChildren(), 8000);
}

/**
 * Replaces the live parts that have changed, and keeps the keyboard's place.
 * @param {string} path
 */
async function swapIn(path) {
  const response = await fetch(path + location.search);
  if (!response.ok) throw new Error(await response.text());
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  const focused = document.activeElement;
  const job = focused?.closest("[data-job]")?.getAttribute("data-job");
  for (const fresh of page.querySelectorAll("[data-live]")) {
    if (!byId(fresh.id).isEqualNode(fresh)) byId(fresh.id).replaceWith(fresh);
  }
  if (focused && !focused.isConnected) {
    (document.getElementById(focused.id) ?? document.getElementById(`job-${job}`))?.focus();
  }
  if (page.title) document.title = page.title;
  const state = page.querySelector(".job");
  if (state) /** @type {Element} */ (document.querySelector(".job")).className = state.className;
}

/**
 * One at a time, so that an old answer never lands on a newer one.
 * @param {() => Promise<void>} update
 */
function enqueue(update) {
  return (updates = updates.then(update).catch((error) => toast(error.message)));
}

function refresh() {
  if (isRefreshDue) return;
  isRefreshDue = true;
  enqueue(() => {
    isRefreshDue = false;
    return swapIn(location.pathname);
  });
}

// A browser allows few connections to one host, so a hidden tab gives up its own.
function listen() {
  changes?.close();
  if (document.hidden) return;
  changes = new EventSource("/changes" + location.search);
  changes.onerror = () => (byId("offline").hidden = false);
  changes.onmessage = ({ data }) => {
    byId("offline").hidden = true;
    if (data !== version) refresh();
    version = data;
  };
}

async function followLog() {
  if (document.querySelector(".job.running") && !document.hidden && byId("offline").hidden) {
    await enqueue(() => swapIn(location.pathname + "/log"));
  }
  setTimeout(followLog, 1000);
}

/** @param {SubmitEvent} event */
async function submit(event) {
  const form = /** @type {HTMLFormElement} */ (event.target);
  if (event.submitter?.hasAttribute("formmethod")) return;
  event.preventDefault();
  if (form.ariaBusy || (form.dataset.confirm && !confirm(form.dataset.confirm))) return;
  const body = new URLSearchParams([...new FormData(form)].map(([name, value]) => [name, String(value)]));
  const output = form.querySelector("output");
  form.ariaBusy = "true";
  try {
    const response = await fetch(form.action, { method: "POST", body, redirect: "manual" });
    if (response.type !== "opaqueredirect") throw new Error(await response.text());
    form.reset();
    output?.replaceChildren();
    form.closest("dialog")?.close();
    toast(form.dataset.done ?? "");
  } catch (error) {
    const { message } = /** @type {Error} */ (error);
    if (output) output.textContent = message;
    else toast(message);
  }
  form.ariaBusy = null;
  refresh();
}

const dialog = document.querySelector("dialog");
if (dialog) {
  byId("open-deal").addEventListener("click", () => dialog.showModal());
  document.addEventListener("keydown", (event) => {
    if (event.key !== "n" || dialog.open || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    dialog.showModal();
  });
}
document.addEventListener("submit", submit);
document.addEventListener("visibilitychange", listen);
listen();
followLog();
