import { el, link, pill, prose } from "./dom.js";
import { percent, plural, severityOf, whole } from "./format.js";

// Lists replicas, each with links to its GPUs. With `adapter`, it also says which of them lack that adapter.
export function replicaList(replicas, { gpus }, { withModel = false, adapter = null } = {}) {
  const gpuLink = (id) => [link("gpu", id, "name", `GPU #${gpus.find((it) => it.id === id)?.index ?? id}`), " "];
  const item = (replica) => {
    const figures = [
      `${whole(replica.in_flight)} running`,
      plural(replica.conversations, "conversation"),
      replica.gpu_share < 1 && `${percent(replica.gpu_share)} of the GPU`,
      replica.adapters.length && plural(replica.adapters.length, "adapter"),
      replica.faults && plural(replica.faults, "failed attempt"),
      replica.vllm_version && `vLLM ${replica.vllm_version}`,
    ];
    return el(
      "li",
      "",
      el(
        "p",
        "",
        withModel && [link("model", replica.model, "name", replica.model), " on "],
        replica.gpus.length ? replica.gpus.map(gpuLink) : [el("b", "", replica.label), " "],
        pill(severityOf(replica.state), replica.state),
        replica.circuit !== "closed" && [" ", pill(severityOf(replica.circuit), `circuit ${replica.circuit}`)],
        adapter && !replica.adapters.includes(adapter) && [" ", pill("warning", "adapter not loaded")],
      ),
      replica.detail && replica.detail !== replica.state && el("p", "", prose(replica.detail)),
      el("p", "faint", figures.filter(Boolean).join(" · ")),
    );
  };
  return el("ul", "log replicas", replicas.length ? replicas.map(item) : el("li", "faint", "None."));
}
