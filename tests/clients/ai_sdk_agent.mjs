// An ordinary AI SDK agent. Arguments: the folder that holds node_modules, the base URL, and a JSON file of tools.
import { readFileSync } from "node:fs";
import { createRequire } from "node:module";
import { pathToFileURL } from "node:url";

const [folder, baseURL, file] = process.argv.slice(2);
const load = (name) => import(pathToFileURL(createRequire(`${folder}/`).resolve(name)));
const { jsonSchema, stepCountIs, streamText, tool } = await load("ai");
const { createAnthropic } = await load("@ai-sdk/anthropic");

const called = [];
const tools = {};
for (const { name, description, input_schema } of JSON.parse(readFileSync(file, "utf8"))) {
  const execute = async () => (called.push(name), "ok");
  tools[name] = tool({ description, inputSchema: jsonSchema(input_schema), execute });
}
const result = streamText({
  model: createAnthropic({ baseURL, apiKey: "dummy" })("claude-opus-5-6"),
  prompt: "Go.",
  tools,
  stopWhen: stepCountIs(10),
  maxOutputTokens: 1000,
  providerOptions: { anthropic: { cacheControl: { type: "ephemeral" } } },
});
console.log(JSON.stringify({ text: await result.text, called }));
