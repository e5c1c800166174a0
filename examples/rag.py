"""Embed, rerank and answer through LangChain: python examples/rag.py BASE_URL CHAT_MODEL EMBED_MODEL RERANK_MODEL

It needs langchain-openai, and takes the pool's key from OPENAI_API_KEY.
"""

import os
import sys

from langchain_core.documents import Document
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import ChatOpenAI, OpenAIEmbeddings

QUESTION = "What is the capital of France?"
FACTS = [
    "Bananas are yellow.",
    "France borders Spain.",
    "Paris is the capital of France.",
    "Oslo is the capital of Norway.",
]

if len(sys.argv) != 5:
    sys.exit(__doc__)
base_url, chat_model, embed_model, rerank_model = sys.argv[1:]
os.environ.setdefault("OPENAI_API_KEY", "none")  # a pool without keys accepts any key
chat = ChatOpenAI(base_url=base_url, model=chat_model, max_completion_tokens=24)
# Without this option LangChain sends OpenAI's token ids, which another model's vocabulary would misread.
embeddings = OpenAIEmbeddings(base_url=base_url, model=embed_model, check_embedding_ctx_length=False)


def best_of(documents: list[Document]) -> dict[str, str]:
    body = {"model": rerank_model, "query": QUESTION, "documents": [each.page_content for each in documents]}
    ranked = chat.root_client.post("/rerank", body=body, cast_to=dict[str, list[dict[str, int]]])["results"]
    print("Source:", source := documents[ranked[0]["index"]].page_content)
    return {"source": source, "question": QUESTION}


retriever = InMemoryVectorStore.from_texts(FACTS, embeddings).as_retriever(search_kwargs={"k": 3})
chain = retriever | best_of | ChatPromptTemplate.from_template("{source}\n\n{question}") | chat | StrOutputParser()
print("Answer:", "".join(chain.stream(QUESTION)))
