"""The model list in the formats of clients and marketplaces. Every price is derived from the model's spec."""

from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

from router.catalog import Model
from router.protocol import ModelSpec

Json = dict[str, Any]

_OUTPUTS = {"generate": "text", "embed": "embeddings", "rerank": "rerank"}
_SWITCH = {"type": "boolean"}
_PARAMETERS = {
    "temperature": {"type": "range", "min": 0, "max": 2},
    "top_p": {"type": "range", "min": 0, "max": 1},
    "frequency_penalty": {"type": "range", "min": -2, "max": 2},
    "presence_penalty": {"type": "range", "min": -2, "max": 2},
    "max_tokens": {"type": "integer", "min": 1, "unit": "token"},
    "seed": {"type": "integer"},
    "stop": {"type": "array"},
    "response_format": _SWITCH,
    "structured_outputs": _SWITCH,
}


def for_clients(model: Model) -> Json:
    """Returns a /v1/models entry: OpenAI's fields, plus Anthropic's and Hugging Face's (USD per million tokens)."""
    spec = model.spec
    fields = {"id": spec.name, "object": "model", "created": model.created, "owned_by": "gpu-pool"}
    fields |= {"task": spec.task, "aliases": spec.aliases, "context_length": spec.context_length}
    fields["max_model_len"] = spec.context_length
    fields |= {"type": "model", "display_name": spec.name, "created_at": datetime.fromtimestamp(model.created, UTC)}
    if price := spec.price:
        discount = {"flex_discount": price.flex_discount} if price.flex_discount else {}
        per_million = {"input": price.input, "cached_input": price.cached_input, "output": price.output}
        fields["pricing"] = {name: nano / 1e9 for name, nano in per_million.items()} | discount
    return fields


def of_aliases(entries: list[Json]) -> list[Json]:
    """Returns an entry for each alias that is not a pattern, for model pickers, which read only `id`."""
    return [it | {"id": name, "display_name": name} for it in entries for name in it["aliases"] if "*" not in name]


def for_openrouter(model: Model) -> Json:
    """Returns a model's entry in OpenRouter's schema 2.4, which rejects unknown keys."""
    spec = model.spec
    document = {"schema_version": "2.4", "id": spec.name, "name": spec.name, "created": model.created}
    document |= {"hugging_face_id": spec.hub_id} if spec.hub_id else {}
    return document | {"input_modalities": [_input(spec)], "output_modalities": [_output(spec)]}


def _input(spec: ModelSpec) -> Json:
    text: Json = {"type": "text"}
    if spec.context_length:
        text["supported_inputs"] = {"max_context_length": {"value": spec.context_length, "unit": "token"}}
    if price := spec.price:
        cached = [_priced("cached_prompt", price.cached_input) | {"implicit": True}] if spec.task == "generate" else []
        text["pricing"] = [_priced("prompt", price.input), *cached]
    return text


def _output(spec: ModelSpec) -> Json:
    output: Json = {"type": _OUTPUTS[spec.task], "supported_parameters": {}}
    if spec.task == "generate":
        output |= {"streaming": True, "supported_parameters": _PARAMETERS | ({"tools": _SWITCH} if spec.tools else {})}
        output |= {"pricing": [_priced("completion", spec.price.output)]} if spec.price else {}
    return output


def _priced(kind: str, nano_per_million: int) -> Json:
    return {"type": kind, "unit": "token", "cost_usd": f"{Decimal(nano_per_million).scaleb(-15).normalize():f}"}
