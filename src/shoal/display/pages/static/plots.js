// Fills each card marked data-plots with the plots at that URL, and keeps them current. The card's
// selects are the URL's query. A plot is updated in place, so that its zoom and cursor stay.
import { Figure } from "./plot.js";
import { zone } from "./plot-format.js";

const TIMEOUT_MS = 8000;

function offer(select, choices) {
  select.hidden = !choices.length;
  select.length = Math.min(select.length, choices.length);
  choices.forEach((text, index) => {
    if (index >= select.length) select.add(new Option(text, index));
    else if (select.options[index].text !== text) select.options[index].text = text;
  });
}

class Card {
  constructor(element) {
    this.element = element;
    this.figures = new Map();
    this.requests = 0;
    this.isLoading = false;
    this.shown = null; // the text of the answer that is drawn
    element.addEventListener("change", () => this.load());
    document.addEventListener("shoal:refreshed", () => this.isLoading || this.load());
    this.load();
  }

  async load() {
    const url = new URL(this.element.dataset.plots, location.href);
    for (const select of this.element.querySelectorAll("select")) {
      if (select.value) url.searchParams.set(select.name, select.value);
    }
    const request = ++this.requests;
    this.isLoading = true;
    // The page itself says when the controller is away, or the user has been signed out.
    const text = await fetch(url, { signal: AbortSignal.timeout(TIMEOUT_MS), redirect: "error" })
      .then((answer) => (answer.ok ? answer.text() : null))
      .catch(() => null);
    if (request !== this.requests) return;
    this.isLoading = false;
    if (text === null || text === this.shown) return;
    this.shown = text;
    this.draw(JSON.parse(text));
  }

  draw({ plots, note, choices, utc_offsets }) {
    zone.offsets = utc_offsets;
    this.element.hidden = !plots.length && !note;
    const noteElement = this.element.querySelector(".note");
    if (noteElement.textContent !== note) noteElement.textContent = note;
    for (const select of this.element.querySelectorAll("select[data-choices]")) {
      offer(select, choices[select.name] ?? []);
    }
    const [grid, old] = [this.element.querySelector(".plots"), this.figures];
    this.figures = new Map(
      plots.map((plot) => [plot.title, old.get(plot.title) ?? new Figure(this.element.id)]),
    );
    for (const [title, figure] of old) if (!this.figures.has(title)) figure.remove();
    [...this.figures.values()].forEach(({ element }, index) => {
      if (grid.children[index] !== element) grid.insertBefore(element, grid.children[index] ?? null);
    });
    for (const plot of plots) this.figures.get(plot.title).show(plot);
  }
}

for (const element of document.querySelectorAll("[data-plots]")) new Card(element);
