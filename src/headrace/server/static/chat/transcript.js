// Folds events into the items of a conversation. It touches no element.

import { compact, duration, plural } from "../format.js";

const LIVE_OUTPUT = 8000;

/** One agent's items. A sub-agent's thread is itself an item, in the card of the call that started it. */
const thread = (fields) => ({ kind: "thread", items: [], calls: new Map(), ...fields });

/** Views draw only new chunks, and start again if the array is another one. */
function settle(item, text) {
  if (item.chunks.join("") !== text) item.chunks = [text];
  item.done = true;
}

export class Transcript {
  main = thread();
  title = "";
  model = "";
  busy = false;
  outcome = null;
  activity = "";
  tasks = [];
  /** Permission requests that wait for an answer, by id. */
  approvals = new Map();
  /** How many prompts wait for their turn. Events do not give their text. */
  pending = 0;
  /** The waiting prompts that were sent from this tab, by id. */
  expected = new Map();
  /** Items that have changed since the last paint. */
  changed = new Set();

  #threads = new Map([[null, this.main]]);
  #byId = new Map();
  #running = new Set();

  expect(id, text, mode) {
    if (!this.#byId.has(id)) this.expected.set(id, { text, mode });
  }

  add(event) {
    const { data } = event;
    const time = Date.parse(event.timestamp);
    const owner = this.#threads.get(event.agent_id) ?? this.#spawn(event);
    const note = (tone, text, more) => this.#append(owner, { kind: "note", tone, text, more });
    const call = () => this.#call(owner, data.tool_call_id, data.tool_name);

    switch (event.type) {
      case "session.start":
      case "session.resume":
        this.model = data.selected_model;
        break;
      case "session.model_change":
        this.model = data.new_model;
        note("plain", `The model is now ${data.new_model}`);
        break;
      case "session.title_changed":
        this.title = data.title;
        break;
      case "pending_messages.modified":
        this.pending = data.pending;
        break;
      case "session.background_tasks_changed":
        this.tasks = data.tasks.filter((task) => task.status === "running");
        for (const { status, description } of data.tasks) {
          if (status === "running") continue;
          note(status === "failed" ? "warning" : "plain", `Background task ${status}: ${description}`);
        }
        break;
      case "user.message":
        this.#byId.set(data.message_id, this.#append(owner, { kind: "prompt", ...data }));
        this.expected.delete(data.message_id);
        this.busy = true;
        break;

      case "model.call_start":
        owner.thinking = null;
        this.activity = "Waiting for the model";
        break;
      case "model.call_retry": {
        const attempt = `Retry ${data.attempt} of ${data.max_retries} after ${duration(data.delay)}`;
        note("warning", `${attempt}: ${data.error}`);
        break;
      }
      case "assistant.reasoning_delta":
        owner.thinking = this.#text(owner, "thinking", data.reasoning_id, time);
        owner.thinking.chunks.push(data.delta_content);
        break;
      case "assistant.message_delta":
        this.#stopThinking(owner, time);
        owner.message = this.#text(owner, "message", data.message_id, time);
        owner.message.chunks.push(data.delta_content);
        break;
      case "assistant.tool_call_delta":
        this.#stopThinking(owner, time);
        this.activity = "";
        call().written += data.input_delta.length;
        break;
      case "assistant.message":
        this.#message(owner, data, time);
        break;
      case "assistant.reasoning":
        if (owner.thinking) this.#byId.set(data.reasoning_id, owner.thinking);
        owner.thinking = null;
        break;
      case "assistant.message_retracted":
        if (data.tool_call_id) {
          Object.assign(call(), { output: "", progress: "" });
          for (const child of call().items) this.#remove(child);
          break;
        }
        this.#remove(this.#byId.get(data.message_id));
        this.#remove(this.#byId.get(data.reasoning_id));
        this.#byId.delete(data.message_id);
        this.#byId.delete(data.reasoning_id);
        this.#dropCalls(owner, "writing", "ready");
        owner.thinking = null;
        note("plain", "An attempt was withdrawn", data.reason);
        break;

      case "permission.requested": {
        const request = data.permission_request;
        const item = this.#call(owner, request.tool_call_id, request.tool_name);
        Object.assign(item, { before: item.status, status: "asking" });
        this.approvals.set(data.request_id, { ...request, agent: owner.name });
        break;
      }
      case "permission.completed": {
        const item = call();
        if (item.status === "asking") item.status = item.before;
        Object.assign(item, { permission: data.result.kind, began: time });
        this.approvals.delete(data.request_id);
        break;
      }
      case "tool.execution_start":
        Object.assign(call(), { status: "running", began: time }).arguments ??= data.arguments;
        this.#running.add(call());
        break;
      case "tool.execution_partial_result":
        call().output = (call().output + data.partial_output).slice(-LIVE_OUTPUT);
        break;
      case "tool.execution_progress":
        call().progress = data.progress_message;
        break;
      case "tool.execution_complete": {
        const item = call();
        item.status = data.success ? "success" : (data.error?.code ?? "failed");
        item.result = data.result?.content ?? data.error?.message ?? "";
        item.took = time - item.began;
        this.#running.delete(item);
        owner.calls.delete(data.tool_call_id); // Some providers use the same ids in every turn.
        break;
      }
      case "subagent.started":
        this.#touch(owner).name = data.agent_display_name;
        break;
      case "subagent.failed":
        note("warning", data.error);
        break;
      case "skill.invoked":
        note("plain", `Using the skill ${data.name}`);
        break;
      case "session.compaction_start":
        this.activity = "Compacting the context";
        break;
      case "session.compaction_complete": {
        const sizes = `${compact(data.pre_compaction_tokens)} to ${plural(data.post_compaction_tokens, "token")}`;
        if (data.success) note("plain", `Context compacted from ${sizes}`, data.summary_content);
        else note("warning", `Compaction failed: ${data.error}`);
        this.activity = "Waiting for the model";
        break;
      }

      case "assistant.turn_end":
        // A crash lost this message before any of it was stored, so no other viewer has it.
        if (!owner.message?.done) this.#remove(owner.message);
        this.#stopThinking(owner, time);
        this.#dropCalls(owner, "writing");
        this.activity = "";
        break;
      case "session.error":
        note("error", data.message);
        break;
      case "abort":
        note("plain", data.reason === "shutdown" ? "Stopped, because the server shut down" : "Stopped");
        break;
      case "assistant.idle":
        this.outcome = data.outcome;
        for (const id of data.message_ids) this.expected.delete(id);
        break;
      case "session.idle":
      case "session.shutdown":
        Object.assign(this, { busy: false, activity: "", pending: 0 });
        this.approvals.clear();
        break;
    }
  }

  #touch(item) {
    this.changed.add(item);
    return item;
  }

  #append(owner, item) {
    this.#touch(owner).items.push(item);
    return item;
  }

  #remove(item) {
    if (item) this.#touch(item).removed = true;
  }

  #spawn({ agent_id, parent_tool_use_id }) {
    // Two agents can each have a call with this id. The one that has started no sub-agent yet is meant.
    const calls = [...this.#running].filter(({ id }) => id === parent_tool_use_id);
    const parent =
      calls.find((each) => !each.items.length) ??
      calls.at(-1) ??
      this.#call(this.main, parent_tool_use_id, "Agent");
    const child = this.#append(parent, thread({ name: "Sub-agent" }));
    this.#threads.set(agent_id, child);
    return child;
  }

  #text(owner, kind, id, began) {
    this.activity = "";
    if (!this.#byId.has(id)) this.#byId.set(id, this.#append(owner, { kind, chunks: [], began }));
    return this.#touch(this.#byId.get(id));
  }

  #stopThinking({ thinking }, time) {
    if (thinking && thinking.took === undefined) this.#touch(thinking).took = time - thinking.began;
  }

  #message(owner, data, time) {
    if (data.reasoning_text) {
      owner.thinking ??= this.#append(owner, { kind: "thinking", chunks: [], took: 0 });
      settle(this.#touch(owner.thinking), data.reasoning_text);
    }
    this.#stopThinking(owner, time);
    if (data.content || this.#byId.has(data.message_id) || data.finish_reason === "length") {
      const message = this.#text(owner, "message", data.message_id, time);
      settle(message, data.content);
      message.finish = data.finish_reason;
    }
    for (const request of data.tool_requests ?? []) {
      const call = this.#call(owner, request.tool_call_id, request.name);
      Object.assign(call, { name: request.name, arguments: request.arguments, status: "ready" });
    }
    this.#dropCalls(owner, "writing");
  }

  #call(owner, id, name) {
    if (!owner.calls.has(id)) {
      const call = { kind: "call", id, name, status: "writing", written: 0, output: "", items: [] };
      owner.calls.set(id, this.#append(owner, call));
    }
    return this.#touch(owner.calls.get(id));
  }

  /** The model began these calls, and they will never run. */
  #dropCalls(owner, ...statuses) {
    for (const [id, call] of owner.calls) {
      if (!statuses.includes(call.status)) continue;
      this.#remove(call);
      owner.calls.delete(id);
    }
  }
}
