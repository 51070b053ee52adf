// Fetches the page again, and replaces those parts marked data-live that have changed.
const INTERVAL_MS = 2000;
const TIMEOUT_MS = 15000;

function isBeingSelected(part) {
  const selection = getSelection();
  return !selection.isCollapsed && selection.containsNode(part, true);
}

// Replaces a part of the page, keeping its scroll positions, open details and focus.
function replace(part, fresh) {
  const all = (root, selector) => [...root.querySelectorAll(selector)];
  const scrolls = all(part, ".scroll").map((box) => ({
    left: box.scrollLeft,
    top: box.scrollTop + box.clientHeight >= box.scrollHeight - 4 ? Infinity : box.scrollTop,
  }));
  const opened = all(part, "details").map((details) => details.open);
  const focused = all(part, "a, button, summary").indexOf(document.activeElement);
  part.replaceWith(fresh);
  all(fresh, "details").forEach((details, at) => (details.open = opened[at] ?? false));
  all(fresh, ".scroll").forEach((box, at) => {
    const { left, top } = scrolls[at] ?? { left: 0, top: Infinity };
    box.scrollTo(left, Math.min(top, box.scrollHeight));
  });
  all(fresh, "a, button, summary")[focused]?.focus({ preventScroll: true });
}

const shown = new Map();

async function refresh() {
  const answer = await fetch(location.href, { signal: AbortSignal.timeout(TIMEOUT_MS) });
  if (answer.status >= 500) throw new Error(answer.statusText);
  if (!answer.ok || answer.redirected) return location.reload(); // signed out, or the job is gone
  const page = new DOMParser().parseFromString(await answer.text(), "text/html");
  for (const part of document.querySelectorAll("[data-live]")) {
    const fresh = page.getElementById(part.id);
    if (fresh && fresh.outerHTML !== shown.get(part.id) && !isBeingSelected(part)) {
      shown.set(part.id, fresh.outerHTML);
      replace(part, fresh);
    }
  }
}

async function refreshLoop() {
  if (!document.hidden) {
    const isUnreachable = await refresh().then(() => false, () => true);
    document.getElementById("away").hidden = !isUnreachable;
  }
  setTimeout(refreshLoop, INTERVAL_MS);
}

for (const part of document.querySelectorAll("[data-live]")) shown.set(part.id, part.outerHTML);
for (const log of document.querySelectorAll("pre.scroll")) log.scrollTop = log.scrollHeight;
// Every page has the warning. One with no other live part, such as an error, is not fetched again.
if (shown.size > 1) setTimeout(refreshLoop, INTERVAL_MS);
