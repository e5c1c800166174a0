import { chart } from "./chart.js";
import { el, percent, plural, prose, seconds, whole } from "./dom.js";

// The label and colour class of each verdict, ordered from worst to best.
export const VERDICTS = {
  down: ["Down", "bad"],
  broken: ["SLA broken", "bad"],
  failing: ["Failing", "bad"],
  refusing: ["Kept, but refusing", "warn"],
  kept: ["SLA kept", "good"],
  idle: ["Idle", "quiet"],
  waiting: ["Waiting", "quiet"],
};

export function worstFirst(models) {
  const order = Object.keys(VERDICTS);
  return models.toSorted((a, b) => order.indexOf(a.recent.verdict) - order.indexOf(b.recent.verdict));
}

export function modelRow(model, history, hue) {
  const [words, tone] = VERDICTS[model.recent.verdict];
  const live = model.conversations ? ` · ${plural(model.conversations, "conversation")}` : "";
  const counts = `${plural(model.ready_replicas, "replica")} · ${whole(model.in_flight)} running · ${whole(model.waiting)} waiting${live}`;
  const about = el(
    "div",
    "about",
    el("h3", `named ${hue}`, model.name),
    el("span", `pill ${tone}`, words),
    el("p", "faint", history || model.ready_replicas ? counts : prose(model.recent.why)),
    footprint(model) && el("p", "faint", footprint(model)),
  );
  return el("article", `panel model ${history ? "" : "unused"}`, about, history && figures(model, history));
}

function footprint({ base, gpus_per_replica: gpus, gpu_share: share }) {
  if (base) return `an adapter of ${base}`;
  if (gpus > 1) return `${gpus} GPUs in each replica`;
  return share < 1 && `${Math.round(100 * share)}% of a GPU`;
}

function figures({ recent, ttft_target_s: target, ...model }, history) {
  const late = recent.late ? `, ${whole(recent.late)} late` : "";
  const pace = recent.on_pace_share === null ? "" : ` · ${percent(recent.on_pace_share)} on pace`;
  return [
    figure(
      "First token, P99",
      seconds(model.ttft_p99_s),
      [el("span", "key target", `target ${target} s${late}`), el("span", "key second", `${seconds(model.ttft_p99_all_s)} with flex`)],
      chart({ first: history.ttft_p99_s, second: history.ttft_p99_all_s.map((it) => it && Math.min(it, 2 * target)) }, { format: seconds, least: 1.25 * target, target }),
    ),
    figure(
      "Refused",
      percent(recent.refused_share),
      el("span", "key second", `${percent(recent.flex_share)} served as flex`),
      chart({ second: history.flex_share, alarm: history.refused_share }, { format: percent, least: 0.1 }),
    ),
    figure(
      "Tokens/s",
      whole(recent.output_tokens_per_s),
      `output${pace}`,
      chart({ first: history.output_tokens_per_s }, { format: whole, least: 10 }),
    ),
    figure(
      "Cache hits",
      percent(recent.cached_share),
      "of prompt tokens",
      chart({ first: history.cached_share }, { format: percent, least: 1 }),
    ),
  ];
}

function figure(title, value, note, drawing) {
  const head = el("div", "head", el("span", "faint", title), el("b", "", value));
  return el("div", "figure", head, drawing, el("p", "faint note", note));
}
