// Follows the logs on a page, and adds earlier or later lines in place. A log's <pre> holds parts,
// each a <span> with its byte offsets, and last a <span> for a line that is not finished.
const TIMEOUT_MS = 8000;
const LONGEST_CATCH_UP = 256 << 10; // bytes; from further behind it jumps to the end
const KEPT_WHILE_FOLLOWING = 1 << 20;

const preOf = (log) => log.querySelector("pre");
const partsOf = (log) => [...log.querySelectorAll("[data-start]")];
const startOf = (log) => Number(partsOf(log)[0].dataset.start);
const endOf = (log) => Number(partsOf(log).at(-1).dataset.end);
const isLast = (log) => log.hasAttribute("data-last");
const isAtBottom = (pre) => pre.scrollTop + pre.clientHeight >= pre.scrollHeight - 4;

function isBeingRead(log) {
  const selection = getSelection();
  const isSelected = !selection.isCollapsed && selection.containsNode(preOf(log), true);
  return isSelected || !isAtBottom(preOf(log));
}

async function fetchLog(log, query = "") {
  const answer = await fetch(log.dataset.url + query, { signal: AbortSignal.timeout(TIMEOUT_MS) });
  const page = new DOMParser().parseFromString(await answer.text(), "text/html");
  const fresh = page.getElementById(log.id);
  if (!fresh) throw new Error("the answer has no log");
  return fresh;
}

function showLinks(log) {
  const [earlier, later, follow] = [".earlier", ".later", ".follow"].map((s) => log.querySelector(s));
  earlier.hidden = startOf(log) === 0;
  earlier.search = `before=${startOf(log)}`;
  later.hidden = isLast(log);
  later.search = `after=${endOf(log)}`;
  follow.hidden = isLast(log) && isAtBottom(preOf(log));
}

function append(log, fresh) {
  preOf(log).lastChild.replaceWith(...preOf(fresh).children);
  log.dataset.size = isLast(fresh) ? fresh.dataset.size : endOf(fresh); // how far it is shown
  log.toggleAttribute("data-last", isLast(fresh));
  // A progress bar that redraws its line adds parts with no text.
  const [before, added] = partsOf(log).slice(-2);
  if (added && !added.textContent) {
    before.dataset.end = added.dataset.end;
    added.remove();
  }
}

async function addEarlier(log) {
  const [part] = partsOf(await fetchLog(log, `?before=${startOf(log)}`));
  const pre = preOf(log);
  const below = pre.scrollHeight - pre.scrollTop;
  pre.prepend(part);
  // Half a box of the new lines comes into view, above those that were being read.
  pre.scrollTop = pre.scrollHeight - below - pre.clientHeight / 2;
}

async function addLater(log) {
  append(log, await fetchLog(log, `?after=${endOf(log)}`));
}

async function jumpToEnd(log) {
  const fresh = await fetchLog(log);
  for (const part of partsOf(log)) part.remove();
  append(log, fresh);
  preOf(log).scrollTop = preOf(log).scrollHeight;
}

// Adds what has been written since. It never moves or drops lines that are being read.
async function follow(log, size) {
  if (size - endOf(log) > LONGEST_CATCH_UP) {
    return isBeingRead(log) ? log.removeAttribute("data-last") : jumpToEnd(log);
  }
  do {
    const fresh = await fetchLog(log, `?after=${endOf(log)}`);
    const stays = isBeingRead(log);
    append(log, fresh);
    if (stays) continue;
    while (partsOf(log).length > 2 && endOf(log) - startOf(log) > KEPT_WHILE_FOLLOWING) {
      partsOf(log)[0].remove();
    }
    preOf(log).scrollTop = preOf(log).scrollHeight;
  } while (!isLast(log) && endOf(log) < size);
  log.toggleAttribute("data-last", true); // the next refresh takes what has come meanwhile
}

// The changes to one log are made in turn, since each starts from the offsets of the last.
const turns = new WeakMap();

function change(log, action) {
  const status = log.querySelector("[role=status]");
  const turn = (turns.get(log) ?? Promise.resolve()).then(async () => {
    try {
      await action(log);
      status.textContent = "";
    } catch {
      status.textContent = "The log cannot be read just now.";
    }
    showLinks(log);
  });
  turns.set(log, turn);
}

const ACTIONS = { earlier: addEarlier, later: addLater, follow: jumpToEnd };

addEventListener("click", (event) => {
  const link = event.target.closest?.(".log a");
  const action = ACTIONS[link?.className];
  if (!action || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  change(link.closest(".log"), action);
});

addEventListener("scroll", ({ target }) => {
  if (target.matches?.(".log pre")) showLinks(target.closest(".log"));
}, true);

const seen = new WeakSet(document.querySelectorAll(".log[data-url]"));

document.addEventListener("shoal:refreshed", ({ detail: { page } }) => {
  for (const log of document.querySelectorAll(".log[data-url]")) {
    if (!seen.has(log)) preOf(log).scrollTop = preOf(log).scrollHeight;
    seen.add(log);
    const size = Number(page.getElementById(log.id)?.dataset.size);
    change(log, () => isLast(log) && size > log.dataset.size && follow(log, size));
  }
});
