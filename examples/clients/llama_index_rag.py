"""Embeds, reranks and answers.

It needs llama-index-llms-openai-like, llama-index-embeddings-openai-like and llama-index-postprocessor-cohere-rerank.
"""

import os

from llama_index.core import Document, VectorStoreIndex
from llama_index.embeddings.openai_like import OpenAILikeEmbedding
from llama_index.llms.openai_like import OpenAILike
from llama_index.postprocessor.cohere_rerank import CohereRerank

url, key = os.environ["POOL_URL"], os.environ["POOL_KEY"]
llm = OpenAILike(model="chat", api_base=f"{url}/v1", api_key=key, is_chat_model=True)
embedder = OpenAILikeEmbedding(model_name="embed", api_base=f"{url}/v1", api_key=key)
reranker = CohereRerank(model="rerank", base_url=url, api_key=key, top_n=1)

documents = [Document(text="Bananas are yellow."), Document(text="Oslo is the capital of Norway.")]
index = VectorStoreIndex.from_documents(documents, embed_model=embedder)
print(index.as_query_engine(llm=llm, node_postprocessors=[reranker]).query("What is the capital of Norway?"))
