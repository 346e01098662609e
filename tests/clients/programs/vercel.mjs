// The AI SDK's default provider, through two turns of a person's, with a tool in the first.
import { openai } from "@ai-sdk/openai";
import { generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const weather = tool({
  description: "Look up the weather.",
  inputSchema: z.object({ city: z.string() }),
  execute: async ({ city }) => `18 degrees in ${city}`,
});
const common = { model: openai("scripted"), tools: { weather }, stopWhen: stepCountIs(3) };
const messages = [{ role: "user", content: "What is the weather in Paris?" }];

const first = await generateText({ ...common, messages });
messages.push(...first.responseMessages, { role: "user", content: "Say it again." });
const second = streamText({ ...common, messages });
console.log(JSON.stringify([first.text, await second.text]));
