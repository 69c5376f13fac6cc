// What the inspector knows of a session: its events, spans and totals. It touches no element.

import { count, dollars, duration, subject } from "../format.js";

const words = (text) => text.trim().split(/\s+/);

/** The phases of `SessionEventType`. */
export const PHASES = {
  setup: words(`session.start session.resume pending_messages.modified session.skills_loaded system.message
    session.tools_updated session.model_change`),
  user_turn: words("user.message session.title_changed"),
  assistant_turn: words(`assistant.turn_start session.usage_info model.call_start model.call_retry
    session.compaction_start session.compaction_complete`),
  streaming: words(`assistant.streaming_delta assistant.reasoning_delta assistant.message_start
    assistant.message_delta assistant.tool_call_delta`),
  completion: words(`assistant.usage assistant.message assistant.message_retracted assistant.reasoning
    permission.requested permission.completed tool.execution_start tool.execution_partial_result
    tool.execution_progress tool.execution_complete skill.invoked subagent.started subagent.completed
    subagent.failed assistant.turn_end`),
  idle: words("session.error abort session.usage_checkpoint assistant.idle session.idle"),
  shutdown: words("session.shutdown session.background_tasks_changed"),
  any: [],
};
const PHASE_OF = new Map(
  Object.entries(PHASES).flatMap(([phase, types]) => types.map((type) => [type, phase])),
);

const MAX_ROWS = 4;
const IDLE_GAP = 40;

export function tokensPerSecond({ output_tokens, duration, time_to_first_token }) {
  const writing = duration - (time_to_first_token ?? 0);
  return writing > 0 && output_tokens ? (1000 * output_tokens) / writing : null;
}

export function describeUsage(usage) {
  const speed = tokensPerSecond(usage);
  return [
    usage.time_to_first_token !== null && `first token ${duration(usage.time_to_first_token)}`,
    speed && `${count(speed)} tok/s`,
    `${count(usage.input_tokens)} in, ${count(usage.output_tokens)} out`,
    usage.cost !== null && dollars(usage.cost),
  ]
    .filter(Boolean)
    .join(" · ");
}

export class Trace {
  /** Each is `{ at, type, phase, json }`. Only those on screen are parsed again. */
  events = [];
  byPhase = Object.fromEntries(Object.keys(PHASES).map((phase) => [phase, []]));
  /** Rows of spans that do not overlap. A span is `{ at, end, label, event }`, and `end` is null while it lasts. */
  lanes = { model: [], tools: [], hooks: [] };
  totals = { calls: 0, input: 0, output: 0, cost: 0, priced: 0, timed: 0, waiting: 0, writing: 0 };
  busy = false;

  #at = 0;
  #time = null;
  #received = 0;
  #open = new Map();

  /** Milliseconds into the session, less the time that it stood idle. */
  get now() {
    return this.#at + (this.busy ? performance.now() - this.#received : 0);
  }

  add({ type, data, timestamp, agent_id: agent }, json) {
    const time = Math.max(Date.parse(timestamp), this.#time);
    const passed = time - (this.#time ?? time);
    this.#at += this.busy ? passed : Math.min(passed, IDLE_GAP);
    this.#time = time;
    this.#received = performance.now();
    const event = { at: this.#at, type, phase: PHASE_OF.get(type) ?? "any", json };
    this.events.push(event);
    this.byPhase[event.phase].push(event);

    const begin = (lane, id, label, tone) => this.#begin(lane, `${agent} ${id}`, { event, label, tone });
    const end = (id, fields) => this.#end(`${agent} ${id}`, fields);
    const failure = () => !data.success && { tone: "error" };
    switch (type) {
      case "user.message":
        this.busy = true;
        break;
      case "model.call_start":
        begin("model", "model", data.model);
        break;
      case "assistant.usage":
        end("model", { event, waited: data.time_to_first_token, about: describeUsage(data) });
        this.#count(data);
        break;
      case "assistant.turn_end":
        end("model", { tone: "error" }); // It had no usage, so it failed or was stopped.
        break;
      case "tool.execution_start":
        begin("tools", `tool ${data.tool_call_id}`, `${data.tool_name} ${subject(data.arguments)}`.trim());
        break;
      case "tool.execution_complete":
        end(`tool ${data.tool_call_id}`, failure());
        break;
      case "permission.requested":
        begin("tools", data.request_id, `Allow ${data.permission_request.tool_name}?`, "warning");
        break;
      case "permission.completed":
        end(data.request_id);
        break;
      case "hook.start":
        begin("hooks", data.hook_invocation_id, data.hook_type);
        break;
      case "hook.end":
        end(data.hook_invocation_id, failure());
        break;
      case "session.idle":
      case "session.shutdown":
        this.busy = false;
        for (const key of this.#open.keys()) this.#end(key);
        break;
    }
  }

  #begin(lane, key, fields) {
    this.#end(key);
    const rows = this.lanes[lane];
    let row = rows.find((each) => each.at(-1).end !== null);
    if (!row && rows.length < MAX_ROWS) rows.push((row = []));
    const span = { at: this.#at, end: null, ...fields };
    (row ?? rows.at(-1)).push(span);
    this.#open.set(key, span);
  }

  #end(key, fields) {
    if (this.#open.has(key)) Object.assign(this.#open.get(key), { end: this.#at }, fields);
    this.#open.delete(key);
  }

  #count(usage) {
    const { totals } = this;
    totals.calls += 1;
    totals.input += usage.input_tokens;
    totals.output += usage.output_tokens;
    totals.cost += usage.cost ?? 0;
    totals.priced += usage.cost !== null;
    totals.timed += usage.time_to_first_token !== null;
    totals.waiting += usage.time_to_first_token ?? 0;
    totals.writing += usage.duration - (usage.time_to_first_token ?? 0);
  }
}

/** The index of the first event or span that begins at `time` or later. */
export function indexAt(sorted, time, low = 0) {
  for (let high = sorted.length; low < high;) {
    const middle = (low + high) >> 1;
    if (sorted[middle].at < time) low = middle + 1;
    else high = middle;
  }
  return low;
}
