// The catalog editor: line numbers, links from findings to lines, and checks without navigation.

const MAX_SELECTION_LENGTH = 80; // a minified catalog is a single line

const form = document.getElementById("check");
const editor = form.elements.catalog;
const gutter = form.querySelector(".gutter");
const report = document.getElementById("report");
let controller;

function updateGutter() {
  gutter.textContent = editor.value.split("\n").map((_, index) => index + 1).join("\n");
  gutter.scrollTop = editor.scrollTop;
}

// Selects the text at the 1-based `line` and `column`, which counts code points.
function selectLine(line, column) {
  const lines = editor.value.split("\n");
  const text = lines[line - 1] ?? "";
  const prefix = [...text].slice(0, column - 1).join("");
  const start = lines.slice(0, line - 1).reduce((length, item) => length + item.length + 1, prefix.length);
  editor.focus({ preventScroll: true });
  editor.setSelectionRange(start, start + Math.min(text.length - prefix.length, MAX_SELECTION_LENGTH));
  const { fontSize, fontFamily, lineHeight } = getComputedStyle(editor);
  const context = document.createElement("canvas").getContext("2d");
  context.font = `${fontSize} ${fontFamily}`;
  editor.scrollTo(
    context.measureText(prefix).width - editor.clientWidth / 2,
    (line - 0.5) * parseFloat(lineHeight) - editor.clientHeight / 2,
  );
  if (getComputedStyle(form).position !== "sticky") editor.scrollIntoView({ block: "nearest" });
}

async function checkCatalog() {
  controller?.abort();
  const { signal } = (controller = new AbortController());
  form.ariaBusy = "true";
  let page;
  try {
    const response = await fetch(location.pathname, { method: "POST", body: new FormData(form), signal });
    page = new DOMParser().parseFromString(await response.text(), "text/html");
  } catch {
    if (signal.aborted) return;
  }
  form.ariaBusy = null;
  document.querySelector("main > [role=alert]")?.remove();
  const elements = [page?.querySelector("[role=alert]"), ...(page?.getElementById("report")?.children ?? [])].filter(Boolean);
  report.replaceChildren(...(elements.length ? elements : [createFailureBanner()]));
  report.firstElementChild.scrollIntoView({ block: "nearest" });
}

function createFailureBanner() {
  const textContent = "The registry did not check the catalog. Try again in a moment.";
  return Object.assign(document.createElement("p"), { className: "banner bad", role: "alert", textContent });
}

editor.addEventListener("input", updateGutter);
editor.addEventListener("scroll", () => (gutter.scrollTop = editor.scrollTop));
addEventListener("pageshow", updateGutter); // Back restores the text without an input event
form.addEventListener("submit", (event) => {
  event.preventDefault();
  checkCatalog();
});
report.addEventListener("click", (event) => {
  const link = event.target.closest("[data-line]");
  if (!link) return;
  event.preventDefault();
  selectLine(Number(link.dataset.line), Number(link.dataset.column));
});
updateGutter();
