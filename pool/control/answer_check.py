"""Checks one instance of an engine with the known prompts, before its replica takes traffic."""

import asyncio

from pool.domain.answers import Answers
from pool.domain.deployment import Exit
from pool.domain.engine_spec import EngineSpec
from pool.engines.vllm.client import EngineClient, NotAnsweringError

RETRY_S = 1.0

# The best answers that each model's weights have given, with any flags and any vLLM. They outlast their replica, so
# that the replica's successor is compared with them.
References = dict[tuple[str, ...], Answers]

_FIX = (
    "try another vLLM or other flags, or VLLM_ROCM_USE_AITER = 0 in the model's env; "
    "if such answers are right for this model, set check_answers = false"
)


class AnswerCheck:
    def __init__(self, client: EngineClient, spec: EngineSpec, references: References) -> None:
        self.has_passed = False
        self._client = client
        self._task = spec.task
        self._references, self._key = references, (spec.model, spec.task, spec.weights_name)
        self._asking: asyncio.Task[Answers] | None = None
        self._judged_beside: Answers | None = None

    def begin(self, served_name: str, timeout_s: float) -> None:
        self._asking = self._asking or asyncio.create_task(self._ask(served_name, timeout_s))

    def failure(self) -> Exit | None:
        """Returns why the engine must end, if it must. An engine that has passed is judged again by better answers."""
        if not (self._asking and self._asking.done()):
            return None
        answers, reference = self._asking.result(), self._references.get(self._key)
        if self.has_passed and (reference is self._judged_beside or not (reference and reference.knows_most)):
            return None
        if fault := answers.fault_beside(reference or Answers()):
            return Exit(False, f"{fault}; {_FIX}", not (answers.fault or (reference and reference.knows_most)))
        if answers.features and (not reference or answers.on_topic > reference.on_topic):
            reference = self._references[self._key] = answers
        self.has_passed, self._judged_beside = True, reference
        return None

    def cancel(self) -> None:
        if self._asking:
            self._asking.cancel()

    async def _ask(self, served_name: str, timeout_s: float) -> Answers:
        try:
            async with asyncio.timeout(timeout_s):
                while True:
                    try:
                        return await self._client.answers(served_name, self._task)
                    except NotAnsweringError:  # If the engine has exited, the reconciler cancels this check.
                        await asyncio.sleep(RETRY_S)
        except TimeoutError:
            return Answers(f"it did not answer known prompts within the {timeout_s:g} s of hang_timeout_s")
