// Progressive enhancements: every page works without them. Text is never inserted as markup.

const COPY_FEEDBACK_MS = 2000;
const FORM_OVERHEAD_BYTES = 1000; // allowance for the multipart headers and the CSRF token
const NAVIGATION_MARGIN_PX = 120;

const queryAll = (selector, root = document) => [...root.querySelectorAll(selector)];

function enableCopyButton(button) {
  const code = button.closest("figure").querySelector("pre");
  button.hidden = false;
  button.addEventListener("click", async () => {
    try {
      await navigator.clipboard.writeText(code.textContent);
      button.textContent = "Copied";
    } catch {
      getSelection().selectAllChildren(code); // a page on plain HTTP has no clipboard
      button.textContent = "Selected";
    }
    setTimeout(() => (button.textContent = "Copy"), COPY_FEEDBACK_MS);
  });
}

function enableSelectAll(toggle) {
  const checkboxes = queryAll("[name=subject]", toggle.form);
  toggle.closest("label").hidden = false;
  toggle.form.addEventListener("change", ({ target }) => {
    if (target === toggle) checkboxes.forEach((checkbox) => (checkbox.checked = toggle.checked));
    toggle.checked = checkboxes.every((checkbox) => checkbox.checked);
    toggle.indeterminate = !toggle.checked && checkboxes.some((checkbox) => checkbox.checked);
  });
}

function enforceSizeLimit(control) {
  const maxBytes = Number(control.dataset.maxBytes) - FORM_OVERHEAD_BYTES;
  control.addEventListener("input", () => {
    const { size } = control.files?.[0] ?? new Blob([control.value.replaceAll("\n", "\r\n")]);
    control.setCustomValidity(size > maxBytes ? "This is too large to send. Use the ardor command." : "");
  });
}

// A crawl can take a while: mark the form as busy, and prevent a second submission.
function preventDoubleSubmit(form) {
  form.addEventListener("submit", (event) => {
    if (form.ariaBusy === "true") event.preventDefault();
    form.ariaBusy = "true";
  });
  addEventListener("pageshow", () => (form.ariaBusy = null));
}

queryAll("[data-copy]").forEach(enableCopyButton);
queryAll("[data-select-all]").forEach(enableSelectAll);
queryAll("[data-max-bytes]").forEach(enforceSizeLimit);
queryAll("form[method=post]:not(#check)").forEach(preventDoubleSubmit);
// On a phone the navigation scrolls sideways.
for (const link of queryAll(".side [aria-current]")) {
  link.parentNode.scrollLeft = link.offsetLeft - NAVIGATION_MARGIN_PX;
}
