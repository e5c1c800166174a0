// Follows the pool, and draws the page from each new view. The address's fragment names the open model or GPU.

import { charts } from "./chart.js";
import { el, fill, focusLink, pill, prose } from "./dom.js";
import { clock, plural, severityOf, sum, watts, whole } from "./format.js";
import { describeMachine, gpuPage, sockets } from "./gpus.js";
import { modelCounts, modelList, modelPage } from "./models.js";
import { verdictPanel } from "./verdict.js";

const TIMEOUT_MS = 6000; // The pool holds each answer for 2 s, and may wait another 2 s for its router.
const PAUSE_MS = 1000;
const LATEST_SPANS = 6;

const dialog = document.querySelector("dialog");
const filter = document.getElementById("filter");
const opened = (kind) => new URLSearchParams(location.hash.slice(1)).get(kind);

let view = null;
let seenAt = null;
let isLost = false;
let request = null;
let opener = null; // The section and the link from which the dialog was opened.

async function follow() {
  for (let wait = false; ; ) {
    request = new AbortController();
    try {
      const query = new URLSearchParams({ model: opened("model") ?? "", ...(wait && { wait }) });
      const signal = AbortSignal.any([request.signal, AbortSignal.timeout(TIMEOUT_MS)]);
      const fresh = await (await fetch(`view?${query}`, { signal })).json();
      [view, seenAt, isLost] = [fresh, Date.now() / 1000, false];
      draw();
    } catch (error) {
      if (!request.signal.aborted) lose(error);
    }
    wait = !(isLost || request.signal.aborted);
    if (isLost || view?.status.verdict.condition === "stopping") await new Promise((wake) => setTimeout(wake, PAUSE_MS));
  }
}

// A view that cannot be drawn counts as lost too, so that an old verdict never stays on the page.
function lose(error) {
  isLost = true;
  const hasStopped = view?.status.verdict.condition === "stopping";
  const age = seenAt ? ` The figures below are from ${clock(seenAt)}.` : "";
  const text = hasStopped ? `It was told to stop.${age}` : `This page gets no answer from it (${error.message}), and keeps trying.${age}`;
  const cure = hasStopped
    ? { advice: "Start it again.", command: "pool up" }
    : { advice: "Ask the pool on its own host.", command: "pool status" };
  const [condition, severity, headline] = hasStopped ? ["stopped", "neutral", "Stopped"] : ["lost", "critical", "Lost the pool"];
  drawVerdict({ condition, severity, headline, concerns: [{ text, cure }] });
}

function drawVerdict(verdict) {
  fill("verdict", verdictPanel(verdict));
  document.title = `${verdict.headline} · gpu-pool`;
  document.body.classList.toggle("stale", isLost);
  document.body.classList.toggle("unsure", ["router_down", "stopping"].includes(verdict.condition));
  const banner = document.getElementById("detail-banner");
  banner.hidden = !document.body.matches(".stale, .unsure");
  banner.textContent = `${verdict.headline}. These figures may be out of date.`;
}

function draw() {
  const { status, notices, checks_passed, events, operations } = view;
  const targetsOf = (models) => [...new Set(models.map((model) => model.ttft_target_s))].sort((a, b) => a - b);
  const timed = targetsOf(status.models.filter((model) => model.ttft_p99_s !== null)); // Other targets would flatten the chart.
  const targets = timed.length ? timed : targetsOf(status.models).slice(0, 1);
  if (!isLost) drawVerdict(status.verdict);
  document.getElementById("figures").hidden = false;
  document.getElementById("hardware").hidden = !status.gpus.length && !status.urls.length;
  fill("address", el("code", "", `${status.url}/v1`), status.backend === "stub" && pill("neutral", "simulated"));
  fill("totals", totals(view));
  fill("traffic", charts(view.history, view, targets));
  fill("model-counts", modelCounts(status.models));
  fill("models", modelList(status, filter.value));
  fill("machine", describeMachine(status));
  fill("gpus", sockets(status));
  fill("operations", log(operations.map((it) => [it.phase, it.phase.replace("_", " "), `${it.name}: ${it.text}`]), "None yet."));
  fill("passed", `${plural(checks_passed, "check")} passed`);
  fill("notices", log(notices.map((it) => [it.level, it.level, `${it.subject}: ${it.text}`]), "No findings."));
  fill("events", log(events.map((it) => [it.level, clock(it.at), it.text]), "None yet."));
  drawDetail();
}

function drawDetail() {
  if (!(opened("model") ?? opened("gpu"))) return dialog.close();
  const model = view.status.models.find((it) => it.name === opened("model"));
  const gpu = view.status.gpus.find((it) => it.id === opened("gpu"));
  const missing = el("h2", { id: "detail-title" }, `The pool has no ${opened("model") ?? opened("gpu")}.`);
  fill("detail", model ? modelPage(model, view) : gpu ? gpuPage(gpu, view) : missing);
  if (!dialog.open) dialog.showModal();
}

function totals({ status: { models, gpus, batches, power_w, tokens_per_joule }, history, span_s }) {
  const total = (field) => sum(models, (model) => model[field]);
  const latest = (values) => sum(values.slice(-LATEST_SPANS)) / LATEST_SPANS;
  const count = (state) => gpus.filter((gpu) => gpu.state === state).length;
  const others = ["starting", "checking", "draining", "quarantined", "free"].filter(count).map((it) => `${count(it)} ${it}`);
  return [
    ["Running now", whole(total("in_flight")), `${whole(total("waiting"))} waiting`],
    ["Conversations now", whole(total("conversations")), "with room held for them"],
    ["Output tokens/s", whole(latest(history.output_tokens_per_s)), `last ${LATEST_SPANS * span_s} s`],
    ["Unfinished batches", whole(batches.unfinished), `${plural(batches.lines_left, "line")} left`],
    gpus.length && ["GPUs ready", `${count("ready")} of ${gpus.length}`, others.join(", ")],
    power_w !== null && ["GPU power now", watts(power_w), `${(tokens_per_joule ?? 0).toFixed(2)} tokens/J, last 5 min`],
  ].map((it) => it && el("div", "panel", el("span", "faint", it[0]), el("b", "", it[1]), el("span", "faint", it[2])));
}

function log(rows, otherwise) {
  if (!rows.length) return el("li", "faint", otherwise);
  return rows.map(([word, label, text]) => el("li", "entry", el("small", severityOf(word), label), el("span", "", prose(text))));
}

filter.addEventListener("input", draw);
window.addEventListener("hashchange", () => {
  if (view) drawDetail();
  dialog.scrollTop = 0;
  if (dialog.open) dialog.querySelector("button").focus();
  request.abort(); // The next view has the charts of the model that is open now.
});
dialog.addEventListener("close", () => {
  if (dialog.open) return;
  if (location.hash) history.pushState(null, "", location.pathname);
  if (opener) focusLink(...opener);
});
document.querySelector("main").addEventListener("click", ({ target }) => {
  const link = target.closest("a");
  opener = link && [link.closest("section"), link.getAttribute("href")];
});
dialog.addEventListener("click", (event) => event.target === dialog && dialog.close()); // This is a click on the backdrop.
follow();
