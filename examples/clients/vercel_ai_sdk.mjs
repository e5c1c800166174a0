// A tool loop on Responses and on chat, an embedding and a ranking. It needs ai, @ai-sdk/openai, @ai-sdk/cohere and zod.
import { createCohere } from "@ai-sdk/cohere";
import { createOpenAI } from "@ai-sdk/openai";
import { embed, rerank, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const { POOL_URL, POOL_KEY: apiKey } = process.env;
const openai = createOpenAI({ baseURL: `${POOL_URL}/v1`, apiKey });
const cohere = createCohere({ baseURL: `${POOL_URL}/v2`, apiKey });
const getWeather = tool({ inputSchema: z.object({ city: z.string() }), execute: ({ city }) => `It is sunny in ${city}.` });

// By default, later turns refer to the items that the pool has stored. With store: false, they repeat the items.
for (const [model, settings] of [[openai("chat"), {}], [openai("chat"), { store: false }], [openai.chat("chat"), {}]]) {
  const messages = [{ role: "user", content: "What is the weather in Oslo?" }];
  const options = { model, tools: { getWeather }, stopWhen: stepCountIs(3), providerOptions: { openai: settings } };
  const first = streamText({ ...options, messages });
  messages.push(...(await first.response).messages, { role: "user", content: "And tomorrow?" });
  console.log(await streamText({ ...options, messages }).text);
}
console.log((await embed({ model: openai.embedding("embed"), value: "Oslo" })).embedding.length);
const documents = ["Bananas are yellow.", "Oslo is the capital of Norway."];
console.log((await rerank({ model: cohere.reranking("rerank"), query: "capital of Norway", documents })).ranking);
