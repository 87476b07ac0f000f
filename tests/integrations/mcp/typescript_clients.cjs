// Runs one slow command, which also needs the user's yes, through each TypeScript client with its default timeout.
// Usage: node typescript_clients.cjs COMMAND SERVER_COMMAND...
const [command, program, ...args] = process.argv.slice(2);
const server = { command: program, args, env: process.env };
const identity = { name: "test", version: "1" };
const run = { name: "run", arguments: { command } };
const yes = async () => ({ action: "accept", content: { answer: true } });

// As a model would: read by the handle until the command has ended.
async function byHandle(client) {
  const pages = [(await client.callTool(run)).structuredContent];
  while (pages.at(-1).running) {
    const next = { name: "read_process", arguments: { process: pages[0].process, wait: 600 } };
    pages.push((await client.callTool(next)).structuredContent);
  }
  return pages.map((page) => page.output);
}

async function withVersion1(work) {
  const { Client } = require("@modelcontextprotocol/sdk/client/index.js");
  const { StdioClientTransport } = require("@modelcontextprotocol/sdk/client/stdio.js");
  const { ElicitRequestSchema } = require("@modelcontextprotocol/sdk/types.js");
  const client = new Client(identity, { capabilities: { elicitation: { form: {} } } });
  client.setRequestHandler(ElicitRequestSchema, yes);
  await client.connect(new StdioClientTransport(server));
  return work(client).finally(() => client.close());
}

async function withVersion2(work) {
  const { Client } = require("@modelcontextprotocol/client");
  const { StdioClientTransport } = require("@modelcontextprotocol/client/stdio");
  const options = { capabilities: { elicitation: { form: {} } }, versionNegotiation: { mode: { pin: "2026-07-28" } } };
  const client = new Client(identity, options);
  client.setRequestHandler("elicitation/create", yes);
  await client.connect(new StdioClientTransport(server));
  return work(client).finally(() => client.close());
}

async function asOldTask(client) {
  await client.listTools();
  for await (const message of client.experimental.tasks.callToolStream(run)) {
    if (message.type === "error") throw message.error;
    if (message.type === "result") return [message.result.structuredContent.stdout];
  }
}

async function asTask(client) {
  const tasks = await import(`${process.env.NODE_PATH}/@modelcontextprotocol/ext-tasks/dist/client/index.js`);
  // The SDK can't carry these messages yet, so the package has its user send them.
  const { transport } = client;
  const [waiting, ordinary] = [new Map(), transport.onmessage];
  transport.onmessage = (message) => (waiting.get(message.id) ?? ordinary)(message);
  const rawDispatch = (request) =>
    new Promise((resolve) => {
      const id = `raw-${waiting.size}`;
      waiting.set(id, ({ result, error }) => resolve(error ? { kind: "error", error } : { kind: "result", result }));
      transport.send({ jsonrpc: "2.0", id, ...request });
    });
  const clientCapabilities = { elicitation: { form: {} }, extensions: { "io.modelcontextprotocol/tasks": {} } };
  const v2RequestFraming = { protocolVersion: "2026-07-28", clientInfo: identity, clientCapabilities };
  const options = { endpointId: "test", rawDispatch, v2RequestFraming, onInputRequest: yes };
  const session = tasks.createTaskSessionFromClient(client, options);
  const { outcome } = await (await session.callTool(run.name, run.arguments)).settle();
  await session.close();
  return [tasks.resultFromTaskOutcome(outcome).structuredContent.stdout];
}

Promise.all([withVersion1(byHandle), withVersion2(byHandle), withVersion1(asOldTask), withVersion2(asTask)]).then(
  (outputs) => console.log(JSON.stringify(outputs)),
);
