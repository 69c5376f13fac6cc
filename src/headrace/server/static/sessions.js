// The list of sessions.

import { call, sessionPath } from "./api.js";
import { $, h, reporting } from "./dom.js";
import { ago } from "./format.js";

const PAGE = 100;

export const currentSession = () => new URLSearchParams(location.search).get("session");
export const linkTo = (id) => (id ? `?${new URLSearchParams({ session: id })}` : "./");

export class SessionList {
  #limit = PAGE;
  #shown = "";
  #asked = 0;
  #open;

  /** `open(id)` shows a session, or a new one for null. */
  constructor(open) {
    this.#open = open;
    $("#sidebar").onclick = (event) => {
      const link = event.target.closest("a");
      if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
      event.preventDefault();
      $("#sidebar").togglePopover(false);
      open(new URL(link.href).searchParams.get("session"));
    };
    addEventListener("focus", () => this.refresh());
  }

  async refresh() {
    const asked = ++this.#asked;
    // The list keeps what it has while the server is away, which the bar reports.
    const reply = await call("GET", `sessions?limit=${this.#limit}`).catch(() => null);
    if (!reply || asked !== this.#asked) return;
    const rows = reply.sessions.map((each) => this.#row(each));
    if (rows.length === this.#limit) {
      const onclick = () => {
        this.#limit += PAGE;
        this.refresh();
      };
      rows.push(h("li", h("button.quiet", { onclick }, "Show more")));
    }
    // Replacing rows that look the same would lose the focus, or a click that has begun.
    const looks = rows.map((row) => row.innerHTML).join();
    if (looks !== this.#shown) $("#sessions").replaceChildren(...rows);
    this.#shown = looks;
  }

  #row({ session_id: id, summary, modified }) {
    const title = summary ?? "Empty session";
    const remove = reporting(async () => {
      if (!confirm(`Delete “${title}” for good?`)) return;
      await call("DELETE", sessionPath(id));
      if (id === currentSession()) this.#open(null);
      else await this.refresh();
    });
    const link = { href: linkTo(id), title, ariaCurrent: id === currentSession() ? "page" : null };
    return h(
      "li",
      h("a", link, h("span", title), h("time", { dateTime: modified }, ago(modified))),
      h("button.quiet.delete", { ariaLabel: `Delete ${title}`, onclick: remove }, "×"),
    );
  }
}
