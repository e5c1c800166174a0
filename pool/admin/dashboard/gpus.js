import { celsius, el, gibibytes, percent, plural, watts } from "./dom.js";

const TONES = { ready: "good", free: "quiet", quarantined: "bad" };

export function sockets({ gpus, urls }, hueOf) {
  const nodes = [...new Set(gpus.map((gpu) => gpu.numa_node))].sort((a, b) => a - b);
  const groups = nodes.map((node) => {
    const own = gpus.filter((gpu) => gpu.numa_node === node);
    const title = `${node === null ? "Socket unknown" : `Socket ${node}`} · ${plural(own.length, "GPU")}`;
    return group(title, own.map((gpu) => gpuTile(gpu, hueOf)));
  });
  return urls.length ? [...groups, group("Engines elsewhere", urls.map((url) => remote(url, hueOf(url.model))))] : groups;
}

export function describeMachine({ machine, gpus }) {
  const types = [...new Set(gpus.map((gpu) => gpu.name))].join(", ");
  if (!machine) return types;
  const name = [machine.manufacturer, machine.model].filter(Boolean).join(" ") || "host";
  return `${types && `${types} in `}${name} · host ${watts(machine.power_w)} · inlet ${celsius(machine.inlet_c)}`;
}

function group(title, tiles) {
  return el("div", "socket", el("h3", "faint", title), el("div", "tiles", tiles));
}

function gpuTile({ sensors, ...gpu }, hueOf) {
  const load = el("meter", "");
  load.value = sensors.load ?? 0;
  const errors = [
    [sensors.ecc_uncorrected, "uncorrected ECC"],
    [sensors.ecc_corrected, "corrected ECC"],
    [sensors.pcie_uncorrected, "uncorrected PCIe"],
  ].flatMap(([count, kind]) => (count ? [plural(count, `${kind} error`)] : []));
  const readings = [
    ["load", sensors.load, percent],
    ["memory", sensors.memory_used_bytes, gibibytes],
    ["temperature", sensors.temperature_c, celsius],
    ["power", sensors.power_w, watts],
  ].map(([name, value, format]) => el("span", "", value === null ? `${name} unknown` : format(value)));
  const others = gpu.group.filter((index) => index !== gpu.index).map((index) => `#${index}`);
  const node = tile(`#${gpu.index}`, gpu.state, gpu.model, hueOf(gpu.model), [gpu.detail, ...errors], [
    ...gpu.models.slice(1).map((name) => el("p", `named ${hueOf(name)}`, name)),
    others.length > 0 && el("p", "faint", `one replica with ${others.join(", ")}`),
    sensors.load !== null && load,
    el("p", "faint readings", readings),
  ]);
  node.title = [gpu.id, gpu.pci_address, ...gpu.models, gpu.detail, ...gpu.warnings].filter(Boolean).join("\n");
  return node;
}

function remote({ url, model, ready, detail, circuit }, hue) {
  const state = { open: "failing", half_open: "on trial" }[circuit] ?? "ready";
  return tile("URL", ready || circuit === "open" ? state : "down", model, hue, [detail], el("p", "faint", url));
}

function tile(label, state, model, hue, notes, readings) {
  const tone = ["down", "failing"].includes(state) ? "bad" : (TONES[state] ?? "warn");
  return el(
    "article",
    `panel tile ${hue} is-${tone}`,
    el("div", "head", el("b", "", label), el("span", `state ${tone}`, state)),
    el("p", model ? "named" : "faint", model ?? "no model"),
    readings,
    notes.some(Boolean) && el("p", "detail", notes.filter(Boolean).join("; ")),
  );
}
