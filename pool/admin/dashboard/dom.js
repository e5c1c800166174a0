// Everything on the page is built here, from text nodes, so a name or log line is never parsed as HTML.

// `attributes` is an object, or a string of class names.
export const el = (tag, attributes, ...children) => build(document.createElement(tag), attributes, children);
export const svg = (tag, attributes, ...children) =>
  build(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function build(node, attributes, children) {
  for (const [name, value] of Object.entries(typeof attributes === "string" ? { class: attributes } : attributes)) {
    if (value !== "") node.setAttribute(name, value);
  }
  node.append(...children.flat(Infinity).filter(Boolean));
  return node;
}

// Renders the backticked commands in the pool's messages as code.
export const prose = (text) => text.split("`").map((part, index) => (index % 2 ? el("code", "", part) : part));

export const link = (kind, name, className, ...children) =>
  el("a", { href: `#${new URLSearchParams({ [kind]: name })}`, class: className }, children);

export const pill = (severity, words) => el("span", `pill ${severity}`, words.replaceAll("_", " "));

// Takes pairs of a name and a value, and leaves out those whose value is empty.
export const facts = (pairs) =>
  el("dl", "facts", pairs.map(([name, value]) => value && el("div", "", el("dt", "", name), el("dd", "", value))));

// Gives an element this content by changing only what differs, so that a refresh keeps the focus and the selection.
export function fill(id, ...children) {
  const target = document.activeElement.getAttribute("href");
  const section = document.getElementById(id);
  const hadFocus = target && section.contains(document.activeElement);
  patch(section, el("div", "", children));
  if (hadFocus && document.activeElement.getAttribute("href") !== target) focusLink(section, target);
}

// Follows a link that has moved, even into a fold.
export function focusLink(section, target) {
  const found = section.querySelector(`a[href="${CSS.escape(target)}"]`);
  found?.closest("details")?.setAttribute("open", "");
  found?.focus({ preventScroll: true });
}

function patch(parent, freshParent) {
  const [olds, news] = [[...parent.childNodes], [...freshParent.childNodes]];
  olds.slice(news.length).forEach((old) => old.remove());
  news.forEach((fresh, index) => {
    const old = olds[index];
    if (!old) parent.append(fresh);
    else if (old.isEqualNode(fresh)) return;
    else if (old.nodeName !== fresh.nodeName || old instanceof Text) old.replaceWith(fresh);
    else {
      for (const { name } of [...old.attributes]) if (!fresh.hasAttribute(name) && name !== "open") old.removeAttribute(name);
      for (const { name, value } of fresh.attributes) old.setAttribute(name, value);
      patch(old, fresh);
    }
  });
}
