import { el, svg } from "./dom.js";

const WIDTH = 240;
const HEIGHT = 56;

// Draws a small line chart. `series` maps a CSS class to its values. A null value is drawn as a gap, not as zero.
export function chart(series, { format, least = 0, target = null }) {
  const top = Math.max(least, ...Object.values(series).flat());
  const y = (value) => (HEIGHT - 2 - ((HEIGHT - 4) * value) / (top || 1)).toFixed(1);
  const shapes = Object.entries(series).flatMap(([name, values]) =>
    runsOf(values).flatMap((run) => {
      const x = (index) => ((WIDTH * index) / (values.length - 1)).toFixed(1);
      const points = run.map((index) => `${x(index)} ${y(values[index])}`).join("L");
      return [
        svg("path", { class: `area ${name}`, d: `M${x(run[0])} ${HEIGHT}L${points}V${HEIGHT}` }),
        svg("path", { class: `line ${name}`, d: `M${points}h0.1` }),
      ];
    }),
  );
  if (target !== null) shapes.push(svg("path", { class: "line target", d: `M0 ${y(target)}H${WIDTH}` }));
  const drawing = svg("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none" }, shapes);
  return el("div", "chart", el("span", "scale", format(top)), drawing);
}

function runsOf(values) {
  const runs = [];
  values.forEach((value, index) => {
    if (value === null) return;
    if (runs.at(-1)?.at(-1) === index - 1) runs.at(-1).push(index);
    else runs.push([index]);
  });
  return runs;
}
