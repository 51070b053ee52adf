// Numbers and times as a plot's axes and legend show them.
const SIZES = ["B", "KiB", "MiB", "GiB", "TiB"];

function number(value, digits = 4) {
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e7)) return (+value.toPrecision(digits)).toExponential();
  const rounded = size >= 1000 && digits <= 4 ? Math.round(value) : +value.toPrecision(digits);
  return rounded.toLocaleString("en", { maximumSignificantDigits: 12 });
}

function bytes(value) {
  const power = Math.min(Math.max(0, Math.floor(Math.log2(value) / 10)), SIZES.length - 1);
  return `${number(value / 1024 ** power, 3)} ${SIZES[power]}`;
}

function duration(seconds) {
  if (seconds < 60) return `${number(seconds, 3)}s`;
  const whole = Math.round(seconds);
  const parts = [[whole / 86400, "d"], [(whole / 3600) % 24, "h"], [(whole / 60) % 60, "m"], [whole % 60, "s"]];
  return parts.filter(([n]) => n >= 1).slice(0, 2).map(([n, unit]) => Math.floor(n) + unit).join("");
}

// Times are in the controller's zone, as on the rest of the page.
export const zone = { offsets: [[0, 0]] };
export const offsetAt = (time) => (zone.offsets.findLast(([since]) => since <= time) ?? zone.offsets[0])[1];
const iso = (time) => new Date((time + offsetAt(time)) * 1000).toISOString();

export const VALUE = {
  number: (value) => number(value),
  amount: (value) => number(value, 3),
  bytes,
  fraction: (value) => `${number(100 * value, 3)}%`,
  time: (time) => iso(time).slice(5, 19).replace("T", " "),
  elapsed: duration,
  step: (step) => step.toLocaleString("en"),
};

// Returns the label of a tick, where ticks are `spacing` apart.
export function tick(kind, value, spacing) {
  if (kind === "number") return number(value, 10);
  if (kind === "step") return value.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 10 });
  if (kind !== "time") return VALUE[kind](value);
  const text = iso(value);
  if (spacing < 60) return text.slice(11, 19);
  return text.slice(11, 16) === "00:00" ? text.slice(5, 10) : text.slice(11, 16);
}

const whole = Array.from({ length: 19 }, (_, power) => [1, 2, 5].map((n) => n * 10 ** power)).flat();
const seconds = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800]
  .concat([1, 2, 3, 6, 12].map((hours) => hours * 3600))
  .concat(whole.slice(0, 12).map((days) => days * 86400));

// The spacings that ticks may have, where uPlot's decimal ones do not suit.
export const SPACINGS = {
  step: whole,
  workers: whole,
  time: seconds,
  elapsed: seconds,
  bytes: Array.from({ length: 53 }, (_, power) => 2 ** power),
};
