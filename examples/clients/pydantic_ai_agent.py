"""An agent with one tool and a typed result. It needs pydantic-ai-slim[openai]."""

import os

from pydantic import BaseModel
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider


class Forecast(BaseModel):
    is_sunny: bool


provider = OpenAIProvider(base_url=f"{os.environ['POOL_URL']}/v1", api_key=os.environ["POOL_KEY"])
agent = Agent(OpenAIChatModel("chat", provider=provider), output_type=Forecast)


@agent.tool_plain
def get_weather(city: str) -> str:
    """Returns the weather in a city."""
    return f"It is sunny in {city}."


print(agent.run_sync("What is the weather in Oslo?").output)
