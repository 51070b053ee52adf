// Keeps a page current. It fetches the page again, and morphs each part marked data-live into its
// new form, so that elements keep their identity, focus and scroll position. An element marked
// data-keep belongs to another script, which hears of each refresh by the event shoal:refreshed.
import { Idiomorph } from "./vendor/idiomorph/idiomorph.esm.js"; // version 0.8.0, unmodified

const INTERVAL_MS = 2000;
const TIMEOUT_MS = 8000;
const AFTER_PRESS_MS = 300; // a tap's click comes a little after the finger has left
const LONGEST_PRESS_MS = 5000; // a menu or a drag may swallow the release

// A click is lost if its target moves between the press and the release, so nothing changes then.
let quietUntil = 0;
addEventListener("pointerdown", () => (quietUntil = performance.now() + LONGEST_PRESS_MS), true);
for (const type of ["pointerup", "pointercancel"]) {
  addEventListener(type, () => (quietUntil = performance.now() + AFTER_PRESS_MS), true);
}

async function untilReleased() {
  while (performance.now() < quietUntil) await new Promise((done) => setTimeout(done, 50));
}

function hasSelection(part) {
  const selection = getSelection();
  return !selection.isCollapsed && selection.containsNode(part, true);
}

// What the user has opened, typed or chosen is theirs.
function isSetByUser(attribute, element) {
  if (element.matches("details")) return attribute === "open";
  const isField = element.matches("input:not([type=hidden]), textarea, option");
  return isField && ["value", "checked", "selected"].includes(attribute);
}

function morph(part, fresh) {
  const isAtEnd = (box) => box.scrollTop + box.clientHeight >= box.scrollHeight - 4;
  const scrolledBack = [...part.querySelectorAll("pre.scroll")].filter((box) => !isAtEnd(box));
  const isKept = (node) => node.matches?.("[data-keep]") || node.closest?.("[data-keep]");
  Idiomorph.morph(part, fresh.cloneNode(true), {
    callbacks: {
      beforeNodeMorphed: (old, next) => !(isKept(old) && isKept(next)),
      beforeAttributeUpdated: (attribute, element) => !isSetByUser(attribute, element),
    },
  });
  for (const box of part.querySelectorAll("pre.scroll:not([data-keep], [data-keep] *)")) {
    if (!scrolledBack.includes(box)) box.scrollTop = box.scrollHeight;
  }
}

const liveParts = () => [...document.querySelectorAll("[data-live]")];
const shown = new Map(liveParts().map((part) => [part.id, part.outerHTML]));
let latest = null; // the page as it was last fetched

// Shows the latest page. A part with selected text is left alone, and a notice says so.
function show() {
  let isPaused = false;
  for (const part of liveParts()) {
    const fresh = latest.getElementById(part.id);
    if (!fresh || fresh.outerHTML === shown.get(part.id)) continue;
    if (part.id !== "warning" && hasSelection(part)) {
      isPaused = true;
    } else {
      shown.set(part.id, fresh.outerHTML);
      morph(part, fresh);
    }
  }
  document.getElementById("paused").hidden = !isPaused;
}

// Every page has the warning. One with no other live part, such as an error, fetches only that.
const source = shown.size > 1 ? location.href : document.body.dataset.notices;

async function fetchPage() {
  const answer = await fetch(source, { signal: AbortSignal.timeout(TIMEOUT_MS) });
  if (answer.status >= 500) throw new Error(answer.statusText);
  if (!answer.ok || answer.redirected) location.reload(); // signed out, or the job is gone
  return new DOMParser().parseFromString(await answer.text(), "text/html");
}

let timer = null;
let requests = 0;

async function refresh() {
  clearTimeout(timer);
  if (document.hidden) return;
  const request = ++requests;
  const page = await fetchPage().catch(() => null);
  await untilReleased();
  if (request !== requests) return;
  timer = setTimeout(refresh, INTERVAL_MS);
  document.getElementById("away").hidden = page !== null;
  if (page === null) return;
  latest = page;
  show();
  document.dispatchEvent(new CustomEvent("shoal:refreshed", { detail: { page } }));
}

for (const log of document.querySelectorAll("pre.scroll")) log.scrollTop = log.scrollHeight;
if (source) {
  timer = setTimeout(refresh, INTERVAL_MS);
  document.addEventListener("visibilitychange", refresh);
  document.getElementById("unpause").addEventListener("click", () => {
    getSelection().removeAllRanges();
    show();
  });
}
