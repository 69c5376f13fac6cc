// The box in which prompts are written.

import { $, reporting, setText } from "../dom.js";

const touch = matchMedia("(pointer: coarse)");

export class Composer {
  #box = $("#prompt");
  #busy = false;

  /** `send(prompt, mode)` and `stop()` throw if the server refuses. */
  constructor(send, stop) {
    const box = this.#box;
    const keepDraft = () => sessionStorage.setItem("headrace.draft", box.value);
    let previous = Promise.resolve();
    const submit = reporting(async (mode) => {
      const prompt = box.value;
      if (!prompt.trim()) return;
      box.value = "";
      // One at a time, so that they keep their order and share the session that the first one makes.
      const sending = previous.then(() => send(prompt, mode));
      previous = sending.catch(() => (box.value = [prompt, box.value].filter(Boolean).join("\n\n")));
      await sending;
      keepDraft();
    });
    box.value = sessionStorage.getItem("headrace.draft") ?? "";
    box.oninput = keepDraft;
    box.onkeydown = (event) => {
      if (event.isComposing) return;
      if (event.key === "Escape" && this.#busy) $("#stop").click();
      // A phone's keyboard has no other way to start a line.
      if (event.key !== "Enter" || event.shiftKey || touch.matches) return;
      event.preventDefault();
      submit(event.ctrlKey || event.metaKey ? "immediate" : "enqueue");
    };
    $("#composer").onsubmit = (event) => {
      event.preventDefault();
      submit("enqueue");
    };
    $("#steer").onclick = () => submit("immediate");
    $("#stop").onclick = reporting(() => {
      this.focus();
      return stop();
    });
  }

  /** Except where that would cover half the screen with a keyboard. */
  focus() {
    if (!touch.matches) this.#box.focus();
  }

  paint(busy) {
    this.#busy = busy;
    $("#stop").hidden = $("#steer").hidden = !busy;
    setText($("#send span"), busy ? "Queue" : "Send");
    setText($("#hint"), busy ? "Ctrl+Enter steers · Esc stops" : "Enter sends · Shift+Enter for a new line");
  }
}
