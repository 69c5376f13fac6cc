// Drives the real Vercel AI SDK or AG-UI client. Each line in is a step, and each line out is the state after it.
import { createInterface } from "node:readline";
import { HttpAgent } from "@ag-ui/client";
import { AbstractChat, DefaultChatTransport, lastAssistantMessageIsCompleteWithApprovalResponses } from "ai";

const [protocol, url, token] = process.argv.slice(2);
const headers = { authorization: `Bearer ${token}` };
const tick = () => new Promise((resolve) => setTimeout(resolve, 5));

function vercel() {
  const state = {
    status: "ready",
    messages: [],
    pushMessage: (message) => state.messages.push(message),
    popMessage: () => state.messages.pop(),
    replaceMessage: (index, message) => (state.messages[index] = message),
    snapshot: (value) => structuredClone(value),
  };
  let finished = 0;
  const chat = new (class extends AbstractChat {})({
    id: "chat",
    state,
    transport: new DefaultChatTransport({ api: `${url}/vercel`, headers }),
    sendAutomaticallyWhen: lastAssistantMessageIsCompleteWithApprovalResponses,
    onFinish: () => finished++,
  });
  const parts = () => state.messages.at(-1).parts;
  return {
    send: (text, files) => chat.sendMessage({ text, files }),
    resume: () => chat.resumeStream(),
    async leaveAt(text) {
      const sending = chat.sendMessage({ text: "Hi" });
      while (!state.messages.length || !parts().some((part) => part.text === text)) await tick();
      await chat.stop();
      await sending;
    },
    async answer(approved, reason) {
      const before = finished;
      const { id } = parts().find((part) => part.state === "approval-requested").approval;
      await chat.addToolApprovalResponse({ id, approved, reason });
      while (finished === before) await tick();
    },
    state: () => ({ messages: state.messages, error: chat.error?.message ?? null }),
  };
}

function agUi() {
  const agent = new HttpAgent({ url: `${url}/ag-ui`, headers, threadId: "chat" });
  let last;
  const run = (input) => agent.runAgent(input, { onEvent: ({ event }) => void (last = event) });
  return {
    send(content) {
      agent.addMessage({ id: crypto.randomUUID(), role: "user", content });
      return run({});
    },
    answer(approved, reason) {
      const payload = { approved, reason };
      return run({ resume: agent.pendingInterrupts.map(({ id }) => ({ interruptId: id, status: "resolved", payload })) });
    },
    state: () => ({ messages: agent.messages, last }),
  };
}

// The AG-UI client only warns of what it does not understand.
console.warn = (...words) => {
  throw new Error(words.join(" "));
};
const client = protocol === "vercel" ? vercel() : agUi();
for await (const line of createInterface({ input: process.stdin })) {
  const [step, ...values] = JSON.parse(line);
  await client[step](...values);
  console.log(JSON.stringify(client.state()));
}
