// One plot with its title and legend, as `dashboard/plots/shapes.py` describes it.
import uPlot from "./vendor/uplot/uPlot.esm.js"; // version 1.6.32, unmodified
import { SPACINGS, VALUE, offsetAt, tick } from "./plot-format.js";

const HEIGHT = 190;
const FONT = "11px system-ui, sans-serif";
const FEW_POINTS = 30; // up to this many, each is drawn as a dot
const LOG_RANGE = [1e-20, 1e30]; // within which uPlot has ticks for a logarithmic scale
const TONES = { used: "--blue", limit: "--text", workers: "--grey" };
const MARKS = { preempted: "preemption", failed: "failure" };
const darkScheme = matchMedia("(prefers-color-scheme: dark)");

const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();

function make(tag, className, text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

// Lines have x values of their own, so a line has undefined wherever only another has a point.
function nearestPoint(chart, line, index) {
  const [x, y] = [chart.data[0], chart.data[line]];
  let [before, after] = [index, index];
  while (before >= 0 && y[before] === undefined) before--;
  while (after < y.length && y[after] === undefined) after++;
  if (before < 0 || after === y.length) return index;
  const isHeld = chart.series[line].class !== "curve";
  return isHeld || x[index] - x[before] <= x[after] - x[index] ? before : after;
}

function seriesOf(line, unit) {
  const tone = colour(TONES[line.style] ?? `--line-${line.colour}`);
  const format = VALUE[line.style === "workers" ? "step" : unit];
  const isCurve = line.style === "curve";
  return {
    label: line.label,
    class: line.style,
    scale: line.style === "workers" ? "workers" : "y",
    stroke: tone,
    fill: line.style === "used" ? `${tone}30` : undefined,
    width: isCurve || line.style === "used" ? 1.5 : 1,
    dash: { limit: [6, 4], workers: [2, 3] }[line.style]?.map((n) => n * devicePixelRatio),
    paths: isCurve ? undefined : uPlot.paths.stepped({ align: 1 }),
    points: {
      size: 4,
      fill: tone,
      show: (chart, index) => isCurve && chart.data[index].filter(Number.isFinite).length <= FEW_POINTS,
    },
    // Without a cursor, the legend has each line's last value.
    value: (chart, value, index, at) => {
      const shown = at === null ? chart.data[index]?.findLast((y) => y !== undefined) : value;
      return Number.isFinite(shown) ? format(shown) : "–";
    },
  };
}

function axisOf(kind, options) {
  return {
    font: FONT,
    stroke: colour("--faint"),
    grid: { stroke: colour("--line"), width: 1 },
    ticks: { show: false },
    values: (_, ticks, axis, space, spacing) =>
      ticks.map((value) => (value === null ? null : tick(kind, value, spacing))),
    ...(SPACINGS[kind] && { incrs: SPACINGS[kind] }),
    ...options,
  };
}

// Returns ticks at round numbers, once `shiftAt` is added: a time zone's offset. They are counted,
// because adding a small spacing to a very large step would never reach the end.
const ticksShiftedBy = (shiftAt) => (_, axis, min, max, spacing) => {
  const first = Math.ceil((min + shiftAt(min)) / spacing) * spacing - shiftAt(min);
  const even = Array.from({ length: Math.floor((max - first) / spacing) + 1 }, (_, i) => first + i * spacing);
  return even.map((at) => at + ((shiftAt(min) - shiftAt(at)) % spacing)).filter((at) => at <= max);
};

const widthOfLabels = (_, labels) => 12 + 6.2 * Math.max(3, ...(labels ?? []).map((l) => l?.length ?? 0));
const fromZero = (least) => (_, min, max) => [0, Math.max(1.08 * max, least)];

// A line that is flat, or nearly so, is drawn across the middle.
function aroundValues(_, min, max) {
  if (min === null) return [0, 1];
  const size = Math.max(-min, max);
  const margin = max - min > size * 1e-8 ? max / 20 - min / 20 : size / 10 || 1;
  return [min < 0 ? min - margin : Math.max(0, min - margin), max + margin];
}

const aroundLogs = (_, min, max) => (min ? uPlot.rangeLog(min / 1.05, max * 1.05, 10, false) : [1, 10]);

export class Figure {
  // Figures of one `group` share their cursor.
  constructor(group) {
    this.group = group;
    this.element = make("figure", "plot");
    this.title = make("h3", "");
    this.area = make("div", "area");
    this.footer = make("figcaption", "row legend");
    this.logButton = make("button", "link", "log scale");
    this.resetButton = make("button", "link", "reset zoom");
    const heading = make("div", "heading");
    heading.append(this.title, this.resetButton, this.logButton);
    this.element.append(heading, this.area, this.footer);
    this.hiddenLines = new Set();
    this.wantsLog = false;
    this.zoom = null;

    this.logButton.onclick = () => ((this.wantsLog = !this.wantsLog), this.show(this.plot));
    this.resetButton.onclick = this.area.ondblclick = () => this.zoomTo(null);
    this.redraw = () => this.show(this.plot);
    darkScheme.addEventListener("change", this.redraw);
    this.sizes = new ResizeObserver(() => requestAnimationFrame(() => this.fit()));
    this.sizes.observe(this.area);
  }

  remove() {
    darkScheme.removeEventListener("change", this.redraw);
    this.sizes.disconnect();
    this.chart?.destroy();
    this.element.remove();
  }

  fit() {
    const width = this.area.clientWidth;
    if (width && this.chart && width !== this.chart.width) this.chart.setSize({ width, height: HEIGHT });
  }

  zoomTo(range) {
    this.zoom = range;
    this.show(this.plot);
  }

  show(plot) {
    if (plot.axis !== this.plot?.axis) this.zoom = null;
    this.plot = plot;
    const values = plot.lines.filter((line) => line.style === "curve").flatMap((line) => line.y);
    const fitsLog = (y) => !y || (LOG_RANGE[0] <= y && y <= LOG_RANGE[1]);
    const mayLog = plot.unit === "number" && values.some(Boolean) && values.every(fitsLog);
    const isLog = mayLog && this.wantsLog;
    this.title.textContent = plot.title;
    this.logButton.hidden = !mayLog;
    this.logButton.setAttribute("aria-pressed", isLog);
    this.resetButton.hidden = !this.zoom;

    const data = uPlot.join(plot.lines.map(({ x, y }) => [x, isLog ? y.map((v) => v || null) : y]));
    const lines = plot.lines.map((line) => [line.label, line.style]);
    const shape = JSON.stringify([plot.axis, isLog, darkScheme.matches, lines]);
    if (shape === this.shape) {
      this.chart.setData(data);
    } else {
      this.shape = shape;
      this.chart?.destroy();
      this.chart = new uPlot(this.options(isLog), data, this.area);
      this.chart.over.setAttribute("role", "img");
      this.chart.over.setAttribute("aria-label", `${plot.title} by ${plot.axis}`);
    }
    this.showFooter();
  }

  options(isLog) {
    const { axis, unit, lines } = this.plot;
    const hasWorkers = lines.some((line) => line.style === "workers");
    const isShown = (line) => !this.hiddenLines.has(line.label);
    const least = { fraction: 0.1, bytes: 1 << 20, amount: 0.1 }[unit];
    return {
      width: this.area.clientWidth,
      height: HEIGHT,
      padding: [10, hasWorkers ? 0 : 28, 0, 0],
      scales: {
        x: { time: false, range: () => this.range() },
        y: isLog ? { distr: 3, range: aroundLogs } : { range: unit === "number" ? aroundValues : fromZero(least) },
        workers: { range: fromZero(1) },
      },
      axes: [
        axisOf(axis, { size: 26, space: 72, splits: ticksShiftedBy(axis === "time" ? offsetAt : () => 0) }),
        axisOf(unit, { size: widthOfLabels, space: 28 }),
        axisOf("step", { scale: "workers", side: 1, size: widthOfLabels, grid: { show: false }, show: hasWorkers }),
      ],
      series: [
        {
          label: axis === "step" ? "step" : "at",
          class: "x",
          value: (chart, x, _, at) => VALUE[axis](at === null ? (chart.data[0].at(-1) ?? 0) : x),
        },
        ...lines.map((line) => ({ ...seriesOf(line, unit), show: isShown(line) })),
      ],
      cursor: {
        y: false,
        drag: { setScale: false },
        sync: { key: this.group, filters: { pub: (type) => type.startsWith("mouse") && !/up|down/.test(type) } },
        dataIdx: (chart, line, index) => (line ? nearestPoint(chart, line, index) : index),
      },
      focus: { alpha: 0.25 },
      hooks: {
        draw: [(chart) => this.showMarks(chart)],
        setSelect: [(chart) => this.zoomToSelection(chart)],
        setSeries: [(chart, index, { show }) => this.remember(chart.series[index], show)],
      },
    };
  }

  // The axis covers the marks too, since a job's last failure follows its last value.
  range() {
    if (this.zoom) return this.zoom;
    const { lines, marks } = this.plot;
    const ends = [...lines.flatMap(({ x }) => [x[0], x.at(-1)]), ...marks.map(({ x }) => x)];
    const [min, max] = [Math.min(...ends), Math.max(...ends)];
    return max - min >= 1 ? [min, max] : [min - 1, max + 1];
  }

  zoomToSelection(chart) {
    const { left, width } = chart.select;
    chart.setSelect({ width: 0, height: 0 }, false);
    if (width > 4) this.zoomTo([chart.posToVal(left, "x"), chart.posToVal(left + width, "x")]);
  }

  remember(series, isShown) {
    if (isShown !== undefined) this.hiddenLines[isShown ? "delete" : "add"](series.label);
  }

  showMarks(chart) {
    const { min, max } = chart.scales.x;
    const marks = this.plot.marks.filter(({ x }) => min <= x && x <= max);
    const elements = [...chart.over.querySelectorAll(".plot-mark")];
    for (const spare of elements.slice(marks.length)) spare.remove();
    marks.forEach(({ x, kind, text }, index) => {
      const element = elements[index] ?? chart.over.appendChild(make("span", ""));
      Object.assign(element, { className: `plot-mark ${kind}`, title: text });
      element.style.left = `${(100 * (x - min)) / (max - min)}%`;
    });
  }

  showFooter() {
    const parts = Object.entries(MARKS).flatMap(([kind, name]) => {
      const count = this.plot.marks.filter((mark) => mark.kind === kind).length;
      return count ? [make("span", `key ${kind}`, `${count} ${name}${count > 1 ? "s" : ""}`)] : [];
    });
    if (this.plot.note) parts.push(make("span", "", this.plot.note));
    const text = parts.map((part) => part.textContent).join("");
    if (text !== this.footer.textContent) this.footer.replaceChildren(...parts);
  }
}
