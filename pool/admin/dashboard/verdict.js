// Shows the pool's verdict. The pool computes it, and this page adds nothing to it.

import { el, link, prose } from "./dom.js";

const SHOWN_CONCERNS = 4;

export function verdictPanel({ condition, severity, headline, concerns }) {
  const [shown, others] = [concerns.slice(0, SHOWN_CONCERNS), concerns.slice(SHOWN_CONCERNS)];
  return el(
    "div",
    { class: `panel verdict is-${severity}`, "data-condition": condition },
    el("h1", { class: severity, "aria-live": "polite" }, headline),
    concernList(shown),
    others.length > 0 && el("details", "", el("summary", "", `${others.length} more`), concernList(others)),
  );
}

export function concernList(concerns, { withModel = true } = {}) {
  const item = ({ text, cure, model, gpu }) =>
    el(
      "li",
      "",
      el(
        "p",
        "",
        withModel && model && [link("model", model, "name", model), ": "],
        prose(text.replace(/\.?$/, ". ")),
        gpu && link("gpu", gpu, "", "See the GPU"),
      ),
      cure && el("p", "cure", prose(cure.command ? cure.advice.replace(/\.$/, ": ") : cure.advice), cure.command && el("code", "command", cure.command)),
    );
  return concerns.length > 0 && el("ul", "concerns", concerns.map(item));
}
