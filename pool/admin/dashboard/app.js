import { describeMachine, sockets } from "./gpus.js";
import { clock, el, fill, percent, plural, prose, watts, whole } from "./dom.js";
import { VERDICTS, modelRow, worstFirst } from "./models.js";

const REFRESH_MS = 2000;
const TIMEOUT_MS = 4000;
const HUES = 8;
const LEVELS = { failed: "bad", error: "bad", warning: "warn" };

const isUnhealthy = (tone) => tone === "bad" || tone === "warn";

let updatedAt = null;

async function refresh() {
  const lost = document.getElementById("lost");
  try {
    const response = await fetch("view", { signal: AbortSignal.timeout(TIMEOUT_MS) });
    show(await response.json());
    updatedAt = Date.now() / 1000;
    lost.hidden = true;
  } catch {
    lost.textContent = `Lost the pool${updatedAt ? `. These figures are from ${clock(updatedAt)}` : ""}. Trying again…`;
    lost.hidden = false;
    document.title = "Lost · gpu-pool";
  }
  setTimeout(refresh, REFRESH_MS);
}

function show({ status, histories, notices, checks_passed, events }) {
  const names = status.models.map((model) => model.name);
  const hueOf = (name) => (name === null ? "" : `hue-${names.indexOf(name) % HUES}`);
  const models = worstFirst(status.models);
  const historyOf = (name) => Object.hasOwn(histories, name) && histories[name];

  document.querySelector("main").hidden = false;
  document.getElementById("hardware").hidden = !status.gpus.length && !status.urls.length;
  fill("address", el("code", "", `${status.url}/v1`), status.backend === "stub" && el("span", "pill quiet", "simulated"));
  fill("summary", headline(status, models), el("div", "totals", totals(status)));
  fill("models", models.map((model) => modelRow(model, historyOf(model.name), hueOf(model.name))));
  fill("machine", describeMachine(status));
  fill("gpus", sockets(status, hueOf));
  fill("passed", `${plural(checks_passed, "check")} passed`);
  fill("notices", lines(notices.map((it) => [it.level, it.level, `${it.subject}: ${it.text}`]), "No findings."));
  fill("events", lines(events.map((it) => [it.level, clock(it.at), it.text]), "None yet."));
}

function headline(status, models) {
  const unhealthy = models.filter((model) => isUnhealthy(VERDICTS[model.recent.verdict][1]));
  const quarantined = status.gpus.filter((gpu) => gpu.state === "quarantined").map((gpu) => `#${gpu.index}`);
  const [words, tone] = overall(status, models[0]?.recent.verdict);
  document.title = `${words} · gpu-pool`;
  const reasons = [
    ...unhealthy.map((model) => `${model.name}: ${model.recent.why}.`),
    ...status.problems,
    status.bmc_problem,
    quarantined.length && `In quarantine: ${quarantined.join(", ")}.`,
  ].filter(Boolean);
  return el("div", `panel headline is-${tone}`, el("h1", tone, words), reasons.map((text) => el("p", "", prose(text))));
}

function overall(status, worst) {
  if (status.router_pid === null) return ["The router is not running", "bad"];
  const [words, tone] = {
    down: ["A model is down", "bad"],
    broken: ["The SLA is broken", "bad"],
    failing: ["Requests are failing", "bad"],
    refusing: ["The SLA holds, by refusing requests", "warn"],
    kept: ["The SLA holds", "good"],
    idle: ["Ready, with no recent requests", "good"],
    waiting: ["Starting", "quiet"],
  }[worst];
  return status.problems.length && !isUnhealthy(tone) ? ["The pool has a problem", "warn"] : [words, tone];
}

function totals({ models, gpus, power_w, tokens_per_joule }) {
  const sum = (read) => models.reduce((total, model) => total + read(model), 0);
  const ready = gpus.filter((gpu) => gpu.state === "ready").length;
  const asked = sum((model) => model.recent.requests);
  return [
    ["Output tokens/s", whole(sum((model) => model.recent.output_tokens_per_s))],
    ["Running", whole(sum((model) => model.in_flight))],
    ["Refused", percent(asked ? sum((model) => model.recent.refused_share * model.recent.requests) / asked : null)],
    ["GPUs ready", `${ready} of ${gpus.length}`],
    ["GPU power", power_w === null ? "unknown" : watts(power_w)],
    ["Tokens per joule", tokens_per_joule === null ? "unknown" : tokens_per_joule.toFixed(2)],
  ].map(([name, value]) => el("div", "panel", el("span", "faint", name), el("b", "", value)));
}

function lines(rows, otherwise) {
  if (!rows.length) return el("li", "faint", otherwise);
  return rows.map(([level, label, text]) => el("li", "", el("span", `label ${LEVELS[level] ?? "faint"}`, label), el("span", "", prose(text))));
}

refresh();
