// The tiles of the GPUs and of the engines at a URL, and the page of one GPU.

import { el, facts, link, pill, prose } from "./dom.js";
import { celsius, gibibytes, percent, plural, severityOf, watts, whole } from "./format.js";
import { replicaList } from "./replicas.js";
import { concernList } from "./verdict.js";

const ERRORS = { ecc_uncorrected: "uncorrected ECC", ecc_corrected: "corrected ECC", pcie_uncorrected: "uncorrected PCIe" };

const errorsOf = (sensors) => Object.entries(ERRORS).flatMap(([field, kind]) => (sensors[field] ? [plural(sensors[field], `${kind} error`)] : []));

export function sockets(status) {
  const bySocket = [...Map.groupBy(status.gpus, (gpu) => gpu.numa_node)].sort(([a], [b]) => a - b);
  const group = (title, tiles) => el("div", "socket", el("h3", "faint", title), el("div", "tiles", tiles));
  return [
    bySocket.map(([node, gpus]) =>
      group(`Socket ${node ?? "unknown"} · ${plural(gpus.length, "GPU")}`, gpus.map((gpu) => gpuTile(gpu, status))),
    ),
    status.urls.length > 0 && group("Engines at a URL", status.urls.map(urlTile)),
  ];
}

export function describeMachine({ machine, gpus }) {
  const types = [...new Set(gpus.map((gpu) => gpu.name))].join(", ");
  if (!machine) return types;
  const name = [machine.manufacturer, machine.model].filter(Boolean).join(" ") || "host";
  return `${types && `${types} in `}${name} · host ${watts(machine.power_w)} · inlet ${celsius(machine.inlet_c)}`;
}

function gpuTile({ sensors, ...gpu }, { replicas }) {
  const shareOf = (model) => replicas.find((it) => it.model === model && it.gpus.includes(gpu.id))?.gpu_share ?? 1;
  const notes = [gpu.detail || errorsOf(sensors).join(", "), gpu.warnings.length && plural(gpu.warnings.length, "warning")];
  const readings = [[sensors.load, percent], [sensors.temperature_c, celsius], [sensors.power_w, watts]];
  return tile("gpu", gpu.id, `#${gpu.index}`, gpu.state, notes, [
    gpu.models.map((name) => el("p", "", name, shareOf(name) < 1 && el("small", "", ` ${percent(shareOf(name))}`))),
    gpu.group.length > 0 && el("p", "faint", `group of ${gpu.group.map((index) => `#${index}`).join(" ")}`),
    el("p", "faint readings", readings.map(([value, format]) => value !== null && el("span", "", format(value)))),
    sensors.load !== null && el("meter", { value: sensors.load, "aria-label": "load" }),
  ]);
}

function urlTile({ url, model, ready, detail, circuit }) {
  const state = circuit === "closed" ? (ready ? "ready" : "down") : circuit;
  return tile("model", model, "URL", state, [detail], [el("p", "", model), el("p", "faint", url)]);
}

function tile(kind, name, label, state, notes, body) {
  const [severity, note] = [severityOf(state), notes.filter(Boolean).join("; ")];
  const words = state.endsWith("open") ? `circuit ${state.replace("_", " ")}` : state;
  const head = el("p", "bar", el("b", "", label), el("small", severity, words));
  return link(kind, name, `panel tile is-${severity} ${note.length > 80 ? "wide" : ""}`, head, body, note && el("p", "note", prose(note)));
}

export function gpuPage({ sensors, ...gpu }, { status, findings }) {
  const concerns = status.verdict.concerns.filter((it) => it.gpu === gpu.id).map((it) => ({ ...it, gpu: null }));
  const replicas = status.replicas.filter((it) => it.gpus.includes(gpu.id));
  const checks = (findings[gpu.id] ?? []).toSorted((a, b) => (a.result === "passed") - (b.result === "passed"));
  const check = ({ check, result, detail, cure }) =>
    el("li", "", el("p", "", el("b", "", check), " ", pill(severityOf(result), result)), el("p", "", prose([detail, cure].filter(Boolean).join("; "))));
  return [
    el("h2", { id: "detail-title" }, `GPU #${gpu.index} `, pill(severityOf(gpu.state), gpu.state)),
    concernList(concerns) || (!replicas.length && gpu.detail && el("p", "", prose(gpu.detail))),
    facts([
      ["Id", gpu.id],
      ["Type", gpu.name],
      ["PCI address", gpu.pci_address],
      ["Socket", whole(gpu.numa_node)],
      ["Load", percent(sensors.load)],
      ["Memory", `${gibibytes(sensors.memory_used_bytes)} of ${gibibytes(gpu.memory_bytes)}`],
      ["Temperature", celsius(sensors.temperature_c)],
      ["Power", watts(sensors.power_w)],
      ["Errors", errorsOf(sensors).join(", ")],
    ]),
    el("h3", "", "Replicas"),
    replicaList(replicas, status, { withModel: true }),
    el("h3", "", "Preflight findings"),
    el("ul", "log findings", checks.length ? checks.map(check) : el("li", "faint", prose("None. `pool check` examines it."))),
  ];
}
