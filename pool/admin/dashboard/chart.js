import { el, svg } from "./dom.js";
import { brief, clock, percent } from "./format.js";

const TICK_STEPS_S = [20, 60, 120, 180];
const MOST_STEPS = 4; // On each axis.

// Returns the charts of one history. `targets` are the TTFT targets of the models that it covers.
export function charts(history, view, targets, { withCache = false } = {}) {
  const draw = (title, series, options) => chart(title, series, view, options);
  const inSeconds = (value) => `${brief(value)} s`;
  const tokens = [["first", "live", history.output_tokens_per_s]];
  if (history.batch_tokens_per_s.some(Boolean)) tokens.push(["second", "batches", history.batch_tokens_per_s]);
  return [
    draw("First token, P99", [["first", "standard tier", history.ttft_p99_s]], { format: inSeconds, targets }),
    draw("Requests a second", [
      ["first", "answered", history.served_per_s],
      ["warning", "refused", history.refused_per_s],
      ["second", "missed the SLA", history.missed_per_s],
      ["critical", "failed", history.failed_per_s],
    ]),
    draw("Output tokens a second", tokens),
    withCache && draw("Cache hits", [["first", "share of prompt tokens", history.cached_share]], { format: percent }),
    // Flex may wait for minutes, so on the first chart it would flatten the standard tier and its target.
    withCache &&
      history.ttft_p99_all_s.some(Boolean) &&
      draw("First token with flex, P99", [["second", "all tiers", history.ttft_p99_all_s]], { format: inSeconds }),
  ];
}

// Each series is a colour, a name and its values. A null value is a gap, and the scale always holds every value.
// Positions are percentages, so the chart fits any width with no script.
function chart(title, series, { span_s, history_ends_at }, { format = brief, targets = [] } = {}) {
  const count = series[0][2].length;
  const scale = valueTicks(Math.max(...targets.map((it) => 1.1 * it), ...series.flatMap(([, , values]) => values)) || 1);
  const x = (index) => (100 * index) / (count - 1);
  const y = (value) => 100 - (100 * value) / scale.at(-1);
  const timeOf = (index) => history_ends_at - span_s * (count - 1 - index);
  const rule = (className, value) => svg("line", { class: className, x2: "100%", y1: `${y(value)}%`, y2: `${y(value)}%` });

  const levels = scale.map((value) => [
    rule("grid", value),
    svg("text", { class: "value", x: -6, y: `${y(value)}%` }, format(value)),
  ]);
  const times = timeTicks(timeOf(0), history_ends_at).map(([at, label]) =>
    svg("text", { class: "time", x: `${x((at - timeOf(0)) / span_s)}%`, y: "100%", dy: 16 }, label),
  );
  const drawn = series.filter(([, , values], index) => !index || values.some(Boolean)); // Zeros would hide each other.
  const lines = drawn.map(([colour, , values]) => {
    const point = (value, index) => `${(values[index - 1] ?? null) === null ? "M" : "L"}${x(index).toFixed(2)} ${y(value).toFixed(2)}h0`;
    const isAlone = (index) => (values[index - 1] ?? values[index + 1] ?? null) === null;
    const path = (keep) => values.map((value, index) => (value !== null && keep(index) ? point(value, index) : "")).join("");
    return [svg("path", { class: `line ${colour}`, d: path(() => true) }), svg("path", { class: `line dots ${colour}`, d: path(isAlone) })];
  });
  const readings = series[0][2].map((_, index) => {
    const text = [clock(timeOf(index)), ...series.map(([, name, values]) => `${name}: ${format(values[index])}`)];
    return svg("rect", { x: x(index - 0.5), width: x(1), height: 100 }, svg("title", "", text.join("\n")));
  });
  const peaks = series.map(([, name, values]) => `${name}: at most ${format(Math.max(0, ...values))}`).join("; ");
  const plot = svg("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none" }, lines, readings);
  return el(
    "figure",
    "chart",
    el("figcaption", "", title, " ", el("small", "", `for each ${span_s} s`)),
    svg("svg", { role: "img", "aria-label": peaks }, levels, times, plot, targets.map((it) => rule("target", it))),
    el(
      "p",
      "keys",
      series.map(([colour, name]) => el("span", `key ${colour}`, name)),
      targets.length > 0 && el("span", "key target", `target ${targets.map(format).join(", ")}`),
    ),
  );
}

// Returns round numbers from 0 up to at least `top`.
function valueTicks(top) {
  const unit = 10 ** Math.floor(Math.log10(top / MOST_STEPS));
  const step = unit * [1, 2, 2.5, 5, 10].find((factor) => MOST_STEPS * factor * unit >= top);
  return Array.from({ length: Math.ceil(top / step) + 1 }, (_, index) => index * step);
}

function timeTicks(from, to) {
  const step = TICK_STEPS_S.find((it) => (to - from) / it <= MOST_STEPS);
  const first = Math.ceil(from / step) * step;
  const moments = Array.from({ length: Math.floor((to - first) / step) + 1 }, (_, index) => first + index * step);
  return moments.map((at) => [at, clock(at).slice(0, step < 60 ? 8 : 5)]);
}
