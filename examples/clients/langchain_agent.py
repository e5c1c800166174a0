"""An agent with one tool, and an embedding. It needs langchain and langchain-openai."""

import os

from langchain.agents import create_agent
from langchain_openai import ChatOpenAI, OpenAIEmbeddings

base_url, api_key = f"{os.environ['POOL_URL']}/v1", os.environ["POOL_KEY"]


def get_weather(city: str) -> str:
    """Returns the weather in a city."""
    return f"It is sunny in {city}."


agent = create_agent(ChatOpenAI(model="chat", base_url=base_url, api_key=api_key, streaming=True), [get_weather])
print(agent.invoke({"messages": [("user", "What is the weather in Oslo?")]})["messages"][-1].content)
# Without this option LangChain sends OpenAI's token ids, which another model's vocabulary would misread.
embeddings = OpenAIEmbeddings(model="embed", base_url=base_url, api_key=api_key, check_embedding_ctx_length=False)
print(len(embeddings.embed_query("Oslo")))
