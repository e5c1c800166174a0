// Everything on the page is built here, from text nodes, so a name or log line is never parsed as HTML.

export function el(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children.flat().filter((child) => child || child === 0));
  return node;
}

export function svg(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat());
  return node;
}

// Renders the backticked commands in the pool's messages as code.
export const prose = (text) => text.split("`").map((part, index) => (index % 2 ? el("code", "", part) : part));

// Replaces an element's content only if it changed, so that the user can select and copy text.
export function fill(id, ...children) {
  const node = document.getElementById(id);
  const fresh = el("div", "", ...children);
  if (fresh.innerHTML !== node.innerHTML) node.replaceChildren(...fresh.childNodes);
}

const known = (format) => (value) => (value === null || value === undefined ? "–" : format(value));

export const whole = known((value) => Math.round(value).toLocaleString("en"));
export const seconds = known((value) => `${value.toFixed(value < 10 ? 2 : 0)} s`);
export const percent = known((share) => `${(100 * share).toFixed(share % 1 && (share < 0.1 || share > 0.99) ? 1 : 0)}%`);
export const celsius = known((value) => `${Math.round(value)} °C`);
export const watts = known((value) => (value < 1000 ? `${Math.round(value)} W` : `${(value / 1000).toFixed(1)} kW`));
export const gibibytes = known((bytes) => `${Math.round(bytes / 2 ** 30)} GiB`);
export const clock = (unixTime) => new Date(1000 * unixTime).toLocaleTimeString("en-GB");
export const plural = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
