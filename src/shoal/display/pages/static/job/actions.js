// Sends each action once, since a double click on Rerun would submit two jobs.
const REPEAT_AFTER_MS = 5000; // the user may have stopped the request, and want to try again

const sentAt = new WeakMap();

addEventListener("submit", (event) => {
  const form = event.target;
  if (performance.now() < (sentAt.get(form) ?? -Infinity) + REPEAT_AFTER_MS) event.preventDefault();
  else sentAt.set(form, performance.now());
});

// The Back button can restore the page as it was left, and its forms must work at once.
addEventListener("pageshow", () => [...document.forms].forEach((form) => sentAt.delete(form)));
