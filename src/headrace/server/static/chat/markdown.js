// Markdown that grows. A block is rendered for good once a later one has begun.

import { copyButton, h } from "../dom.js";
import MarkdownIt from "../vendor/markdown-it.esm.min.mjs";
import DOMPurify from "../vendor/purify.es.mjs";

const LINK = /^(https?:\/\/|mailto:)/i;
const SMALL_BLOCK = 8000;
const GROUP = 8000;

const parser = new MarkdownIt({ html: false, linkify: true, breaks: true });
const { escapeHtml } = parser.utils;
parser.validateLink = (url) => LINK.test(url);
parser.linkify.set({ fuzzyLink: false }); // `setup.py` is a file, and not a site in Paraguay.

Object.assign(parser.renderer.rules, {
  // Loading an image would tell its host whatever the model had put in the URL.
  image(tokens, index) {
    const { content } = tokens[index];
    return `<a href="${escapeHtml(tokens[index].attrGet("src"))}">Image: ${escapeHtml(content)}</a>`;
  },
  th_open: aligned,
  td_open: aligned,
});

/** The content security policy allows no `style` attribute. */
function aligned(tokens, index) {
  const side = tokens[index].attrGet("style")?.replace("text-align:", "") ?? "left";
  return `<${tokens[index].tag} align="${side}">`;
}

// The parser writes nothing else. This is for the day that it has a bug.
DOMPurify.setConfig({
  ALLOWED_TAGS:
    "a blockquote br code em h1 h2 h3 h4 h5 h6 hr li ol p pre s strong table tbody td th thead tr ul".split(
      " ",
    ),
  ALLOWED_ATTR: ["align", "class", "href", "start"],
  ADD_URI_SAFE_ATTR: ["align", "start"],
  ALLOWED_URI_REGEXP: LINK,
  RETURN_DOM_FRAGMENT: true,
});

function render(tokens) {
  const fragment = DOMPurify.sanitize(parser.renderer.render(tokens, parser.options, {}));
  for (const link of fragment.querySelectorAll("a")) {
    Object.assign(link, { target: "_blank", rel: "noopener noreferrer", title: link.href });
  }
  for (const code of fragment.querySelectorAll("pre > code")) {
    const pre = code.parentNode;
    const language = code.className.replace("language-", "");
    code.removeAttribute("class");
    const figure = h(
      "figure.code",
      h(
        "figcaption",
        h("span", language),
        copyButton(() => code.textContent),
      ),
    );
    pre.replaceWith(figure);
    figure.append(pre);
  }
  return fragment;
}

export class Markdown {
  element = h("div.markdown");
  #chunks;
  #taken;
  #finished;
  /** Finished blocks sit in groups, which the browser skips while they are out of sight. */
  #group;
  #grouped;
  /** The source and the element of the blocks that may yet change. */
  #source;
  #open;
  /** What has come since they were rendered. */
  #rest;
  #hasReferences;

  /** `chunks` only grows, unless it is another array. */
  update(chunks, done) {
    if (chunks !== this.#chunks) this.#restart(chunks);
    if (this.#finished && this.#taken === chunks.length) return;
    const added = chunks.slice(this.#taken).join("");
    this.#taken = chunks.length;
    this.#source += added;
    // A large block is rendered again only as it grows by an eighth, which keeps the total work linear.
    if (!done && this.#rest.length + added.length < (this.#source.length - SMALL_BLOCK) / 8) {
      this.#rest.appendData(added);
      return;
    }
    this.#render(done);
    // A link's definition can be in any block, so such a text must be read in one piece.
    if (done && this.#hasReferences) {
      this.#restart(chunks);
      this.#taken = chunks.length;
      this.#source = chunks.join("");
      this.#render(true);
    }
    this.#finished = done;
  }

  #restart(chunks) {
    this.#chunks = chunks;
    this.#taken = 0;
    this.#source = "";
    this.#finished = this.#hasReferences = false;
    this.#open = h("div.open");
    this.#rest = new Text();
    this.element.replaceChildren(this.#open);
    this.#beginGroup();
  }

  #finish(tokens) {
    let start = 0;
    tokens.forEach(({ level, nesting, content }, index) => {
      this.#grouped += content.length;
      const full = this.#grouped > GROUP && level === 0 && nesting <= 0;
      if (!full && index < tokens.length - 1) return;
      this.#group.append(render(tokens.slice(start, (start = index + 1))));
      if (!full) return;
      this.#group.classList.add("full");
      this.#beginGroup();
    });
  }

  #beginGroup() {
    this.#open.before((this.#group = h("div.group")));
    this.#grouped = 0;
  }

  #render(done) {
    const lines = this.#source.split(/(?<=\n|\r(?!\n))/);
    // Text that waits for a large block to be rendered again starts on a line of its own.
    const rest = !done && this.#source.length > SMALL_BLOCK && lines.at(-1).length < 500 ? lines.pop() : "";
    const found = {};
    const tokens = parser.parse(lines.join(""), found);
    this.#hasReferences ||= Boolean(found.references);
    // Whether a line begins a block is certain once it and the next, a table's rule perhaps, are whole.
    const certain = ({ level, map }) => level === 0 && map && map[0] + 2 < lines.length;
    const cut = done ? tokens.length : Math.max(0, tokens.findLastIndex(certain));
    this.#finish(tokens.slice(0, cut));
    if (cut || done) this.#source = done ? "" : lines.slice(tokens[cut].map[0]).join("") + rest;
    this.#rest.data = rest;
    if (done) this.#open.replaceChildren();
    else this.#open.replaceChildren(render(tokens.slice(cut)), h("div.rest", this.#rest));
  }
}
