const known = (format) => (value) => (value === null || value === undefined ? "–" : format(value));

export const whole = known((value) => Math.round(value).toLocaleString("en"));
export const brief = known((value) => value.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 3 }));
export const seconds = known((value) => `${value.toFixed(value < 10 ? 2 : 0)} s`);
export const percent = known((share) => `${(100 * share).toFixed(share % 1 && (share < 0.1 || share > 0.99) ? 1 : 0)}%`);
export const celsius = known((value) => `${Math.round(value)} °C`);
export const watts = known((value) => (value < 1000 ? `${Math.round(value)} W` : `${(value / 1000).toFixed(1)} kW`));
export const gibibytes = known((bytes) => `${Math.round(bytes / 2 ** 30)} GiB`);
export const clock = (unixTime) => new Date(1000 * unixTime).toLocaleTimeString("en-GB");
export const plural = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
export const sum = (items, read = (item) => item) => items.reduce((total, item) => total + read(item), 0);

// The colour of each word that the pool uses for the state of a GPU, a replica, a finding, an operation or an event.
const SEVERITIES = {
  good: ["ready", "passed", "succeeded"],
  warning: ["quarantined", "checking", "starting", "draining", "warning", "pending", "loading", "calibrating", "half_open", "rolling_back"],
  critical: ["failed", "error", "backoff", "unresponsive", "open", "down"],
};
export const severityOf = (word) => Object.keys(SEVERITIES).find((it) => SEVERITIES[it].includes(word)) ?? "neutral";
