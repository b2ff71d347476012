// Searches as the user types, and keeps the URL and the history in step with the form.

const DEBOUNCE_MS = 300; // pause in typing before results are requested
const FINAL_SEARCH_DELAY_MS = 2500; // further pause before a provisional query is audited

const form = document.getElementById("search");
let timer, controller, facetTimer, facetController;
let displayedQuery = location.search;
// Keystrokes in quick succession share one history entry.
let lastKeystrokeAt = -Infinity;
let needsHistoryEntry = false;

function buildPageUrl() {
  const url = new URL(form.action);
  url.search = new URLSearchParams([...new FormData(form)].filter(([, value]) => value));
  return url;
}

// Returns null if the request fails or is aborted.
async function fetchPage(pageUrl, liveMode, signal) {
  const url = new URL(pageUrl);
  if (liveMode) url.searchParams.set("live", liveMode);
  try {
    const response = await fetch(url, { signal });
    return new DOMParser().parseFromString(await response.text(), "text/html");
  } catch {
    if (!signal.aborted) showError("The registry cannot be reached. Search again in a moment.");
    return null;
  }
}

function cancelSearch() {
  clearTimeout(timer);
  controller?.abort();
}

function scheduleSearch(liveMode, delayMs) {
  cancelSearch();
  timer = setTimeout(updateResults, delayMs, liveMode);
}

async function updateResults(liveMode) {
  cancelSearch();
  controller = new AbortController();
  const pageUrl = buildPageUrl();
  const page = await fetchPage(pageUrl, liveMode, controller.signal);
  if (!page) return;
  if (!page.getElementById("results")) {
    const errorElement = page.querySelector("[role=alert]");
    return errorElement ? showError(errorElement.textContent) : location.assign(pageUrl); // the session has ended
  }
  recordUrl(pageUrl);
  replaceElements(page, ["tally", "facets", "results"]);
  if ("provisional" in page.getElementById("results").dataset) scheduleSearch("", FINAL_SEARCH_DELAY_MS);
}

async function updateFacet(id) {
  facetController?.abort();
  facetController = new AbortController();
  const page = await fetchPage(buildPageUrl(), "facets", facetController.signal);
  if (page?.getElementById(id) && document.getElementById(id)) replaceElements(page, [id]);
}

function recordUrl(url) {
  if (url.search === location.search) return;
  history[needsHistoryEntry ? "pushState" : "replaceState"](null, "", url);
  needsHistoryEntry = false;
  displayedQuery = location.search;
}

function showError(message) {
  document.getElementById("tally").textContent = message;
  document.getElementById("results").replaceChildren();
}

// Replaces the content of each element in `ids`, and keeps the focus and the expanded facets.
function replaceElements(page, ids) {
  const focused = document.activeElement;
  for (const { id } of form.querySelectorAll("details[id][open]")) page.getElementById(id)?.toggleAttribute("open", true);
  for (const id of ids) document.getElementById(id).replaceChildren(...page.getElementById(id).childNodes);
  if (!focused.isConnected) {
    const isSameControl = (element) => ["name", "value", "href"].every((key) => element[key] === focused[key]);
    ([...form.querySelectorAll("input, a")].find(isSameControl) ?? form.elements.q).focus();
  }
}

function handleKeystroke() {
  needsHistoryEntry ||= performance.now() - lastKeystrokeAt > FINAL_SEARCH_DELAY_MS;
  lastKeystrokeAt = performance.now();
  scheduleSearch("1", DEBOUNCE_MS);
}

function commitSearch(isNewSearch) {
  needsHistoryEntry ||= isNewSearch;
  lastKeystrokeAt = -Infinity;
  updateResults("");
}

form.addEventListener("input", ({ target, isComposing }) => {
  if (target.type === "checkbox") commitSearch(true);
  else if (target !== form.elements.q) {
    clearTimeout(facetTimer);
    facetTimer = setTimeout(updateFacet, DEBOUNCE_MS, target.getAttribute("aria-controls"));
  } else if (!isComposing) handleKeystroke();
});
form.elements.q.addEventListener("compositionend", handleKeystroke);
form.addEventListener("submit", (event) => {
  event.preventDefault();
  commitSearch(lastKeystrokeAt === -Infinity);
});
addEventListener("popstate", () => {
  if (location.search !== displayedQuery) location.reload();
});
document.addEventListener("keydown", (event) => {
  if (event.key === "/" && !["search", "text"].includes(event.target.type) && !event.ctrlKey && !event.metaKey) {
    event.preventDefault();
    form.elements.q.focus();
  }
});

// The `autofocus` attribute would discard the scroll position that Back restores.
if (!location.search && performance.getEntriesByType("navigation")[0]?.type === "navigate") {
  form.elements.q.focus({ preventScroll: true });
}
