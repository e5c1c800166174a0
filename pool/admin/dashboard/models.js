// The list of models, and the page of one model.

import { charts } from "./chart.js";
import { el, facts, link, pill, prose } from "./dom.js";
import { percent, plural, seconds, whole } from "./format.js";
import { replicaList } from "./replicas.js";
import { concernList } from "./verdict.js";

const SHOWN_MODELS = 10;
const ORDER = ["critical", "warning", "good", "neutral"];
const COLUMNS = ["Replicas", "Running", "Waiting", "TTFT P99", "Refused", "Tokens/s"];
const PERIODS = ["ready", "now", "now", "(5 min)", "(5 min)", "(5 min)"];
const WORDS = { kept: "SLA kept", broken: "SLA broken", rejecting: "no answers" };

const rank = ({ verdict, ready_replicas }) => ORDER.indexOf(verdict.severity) + (verdict.severity === "neutral" && !ready_replicas);
const wordOf = ({ verdict, on_demand }) =>
  verdict.condition === "waiting" && on_demand ? "on demand" : (WORDS[verdict.condition] ?? verdict.condition);
const verdictPill = (model) => pill(model.verdict.severity, wordOf(model));
const replicasOf = (model, status) => status.replicas.filter((it) => it.model === (model.base ?? model.name));

export function modelCounts(models) {
  const groups = Map.groupBy(models.toSorted((a, b) => rank(a) - rank(b)), wordOf);
  return [...groups].map(([word, group]) => `${group.length} ${word.replaceAll("_", " ")}`).join(" · ");
}

// Lists the models that match, worst first. A base model with trouble is never folded away.
export function modelList(status, filter) {
  const matches = (model) => [model.name, ...model.aliases].some((it) => it.toLowerCase().includes(filter.trim().toLowerCase()));
  const models = status.models.filter(matches).toSorted((a, b) => rank(a) - rank(b) || !!a.base - !!b.base);
  const shown = Math.max(SHOWN_MODELS, models.filter((model) => !model.base && rank(model) < ORDER.indexOf("good")).length);
  const rows = models.map((model) => row(model, status));
  const heads = COLUMNS.map((name, index) => el("span", "", name, el("small", "", PERIODS[index])));
  return el(
    "div",
    "panel rows",
    el("div", { class: "row heads", "aria-hidden": "true" }, el("span", "", "Model"), el("span", "", "Verdict"), heads),
    rows.slice(0, shown),
    rows.length > shown && el("details", "", el("summary", "", `${rows.length - shown} more`), rows.slice(shown)),
    !rows.length && el("p", "row faint", "No model has that name."),
  );
}

function row(model, status) {
  const { recent } = model;
  const hasTraffic = recent.requests > 0 || model.in_flight + model.waiting + recent.late > 0;
  const values = [
    `${model.ready_replicas} of ${replicasOf(model, status).length}`,
    whole(model.in_flight),
    whole(model.waiting),
    seconds(model.ttft_p99_s),
    percent(recent.refused_share),
    whole(recent.output_tokens_per_s),
  ];
  const notes = [
    footprint(model),
    model.conversations && plural(model.conversations, "conversation"),
    model.batch_lines && plural(model.batch_lines, "batch line"),
  ];
  return link(
    "model",
    model.name,
    `row ${hasTraffic ? "" : "unused"}`,
    el("span", "subject", el("b", "name", model.name), " ", el("small", "", notes.filter(Boolean).join(" · "))),
    el("span", "", verdictPill(model)),
    values.map((value, index) => el("span", "cell", el("small", "", `${COLUMNS[index]} ${PERIODS[index]}`), value)),
  );
}

function footprint({ base, gpus_per_replica: gpus, gpu_share: share }) {
  if (base) return `adapter of ${base}`;
  if (gpus > 1) return `${gpus} GPUs in each replica`;
  return share < 1 && `${Math.round(100 * share)}% of a GPU`;
}

export function modelPage(model, view) {
  const { status, histories } = view;
  const { recent, base } = model;
  const adapters = status.models.filter((it) => it.base === model.name);
  const pace = model.tokens_per_s && model.task === "generate" ? `, then ${model.tokens_per_s} tokens/s` : "";
  return [
    el("h2", { id: "detail-title" }, el("span", "name", model.name), " ", verdictPill(model)),
    concernList(model.verdict.concerns, { withModel: false }),
    model.warnings.map((text) => el("p", "warning", prose(text))),
    facts([
      ["SLA", `first token within ${model.ttft_target_s} s${pace}`],
      ["Task", model.task],
      ["Aliases", model.aliases.join(", ")],
      base ? ["Adapter of", link("model", base, "name", base)] : ["Size", footprint(model)],
    ]),
    el("h3", "", "Now"),
    facts([
      ["Running", whole(model.in_flight)],
      ["Waiting", whole(model.waiting)],
      ["Conversations", !base && whole(model.conversations)],
      ["Batch lines", whole(model.batch_lines)],
    ]),
    el("h3", "", "Last 5 minutes"),
    facts([
      ["Requests", whole(recent.requests)],
      ["First token, P99", seconds(model.ttft_p99_s)],
      ["Late", whole(recent.late)],
      ["On pace", percent(recent.on_pace_share)],
      ["Refused", percent(recent.refused_share)],
      ["Served as flex", percent(recent.flex_share)],
      ["Cache hits", percent(recent.cached_share)],
      ["Estimated TTFTs", model.ttft_estimated_share > 0 && percent(model.ttft_estimated_share)],
    ]),
    el("h3", "", base ? "Replicas of its base" : "Replicas"),
    replicaList(replicasOf(model, status), status, { adapter: base && model.name }),
    Object.hasOwn(histories, model.name) &&
      el("div", "charts", charts(histories[model.name], view, [model.ttft_target_s], { withCache: true })),
    adapters.length > 0 && [
      el("h3", "", plural(adapters.length, "adapter")),
      el("p", "chips", adapters.map((it) => link("model", it.name, "name", it.name, " ", verdictPill(it)))),
    ],
  ];
}
