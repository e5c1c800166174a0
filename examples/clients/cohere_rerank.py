"""Reranks with both versions of Cohere's client. It needs cohere."""

import os

import cohere

url, key = os.environ["POOL_URL"], os.environ["POOL_KEY"]
query, texts = "What is the capital of Norway?", ["Bananas are yellow.", "Oslo is the capital of Norway."]

print(cohere.ClientV2(key, base_url=url).rerank(model="rerank", query=query, documents=texts, top_n=1).results)
documents = [{"text": each} for each in texts]
print(cohere.Client(key, base_url=url).rerank(model="rerank", query=query, documents=documents, top_n=1).results)
