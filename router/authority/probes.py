"""Has a worker send the probes that admission asks for. They take a request's path, but leave no record."""

import random
from functools import partial

from router.admission.estimate.text import Text
from router.admission.probes import WORDS, Probe
from router.admission.replica.state import ReplicaState
from router.admission.ticket import Demand
from router.authority.attempt import Attempt, Send
from router.authority.models import Model
from router.authority.state import AuthorityState
from router.dialects.requests import PROBE_ROUTES
from router.messages import DismissProbe, SendProbe


def start_probe(
    state: AuthorityState, model: Model, replica: ReplicaState, probe: Probe, send: Send, number: int
) -> Attempt:
    task, half_context = model.spec.task, (model.spec.context_length or 4096) // 2
    words = random.choices(WORDS, k=max(min(probe.prompt_tokens, half_context - 16), 1))
    text, spaces, max_tokens = " ".join(words), len(words) - 1, min(probe.output_tokens, half_context)
    demand = Demand(Text(letters=len(text) - spaces, spaces=spaces), streams=task == "generate", max_tokens=max_tokens)
    attempt = Attempt(state, model, send, number, 0, PROBE_ROUTES[task])
    attempt.engine = state.models.engines.get(replica.name)
    attempt.ticket = model.admission.start_probe(replica, probe, demand, state.now, partial(send, DismissProbe(number)))
    send(SendProbe(number, model.spec.name, task, replica.name, text, max_tokens))
    return attempt
