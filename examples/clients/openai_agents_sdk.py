"""An agent with one tool, on the Responses API. It needs openai-agents."""

import os

from agents import Agent, Runner, function_tool, set_default_openai_client, set_tracing_disabled
from openai import AsyncOpenAI

set_default_openai_client(AsyncOpenAI(base_url=f"{os.environ['POOL_URL']}/v1", api_key=os.environ["POOL_KEY"]))
set_tracing_disabled(True)  # otherwise the SDK sends its traces to OpenAI


@function_tool
def get_weather(city: str) -> str:
    """Returns the weather in a city."""
    return f"It is sunny in {city}."


agent = Agent(name="forecaster", model="chat", instructions="Be brief.", tools=[get_weather])
print(Runner.run_sync(agent, "What is the weather in Oslo?").final_output)

# This way, each request has only its new items, and the pool adds the stored ones.
first = Runner.run_sync(agent, "What is the weather in Oslo?", auto_previous_response_id=True)
print(Runner.run_sync(agent, "And tomorrow?", previous_response_id=first.last_response_id).final_output)
