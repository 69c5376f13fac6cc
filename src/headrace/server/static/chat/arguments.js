// A tool call's arguments, whole, and with nothing in them hidden.

import { h } from "../dom.js";

// Controls, format characters, every kind of space but the plain one, and all else that has no ink.
const HIDDEN = /((?! )[\p{C}\p{Z}\p{Default_Ignorable_Code_Point}\u2800])/u;

export function visible(text) {
  return text.split(HIDDEN).map((piece, index) => {
    if (index % 2 === 0) return piece;
    if (piece === "\n") return h("span.newline", piece);
    if (piece === "\t") return h("span.tab", piece);
    return h("mark", `U+${piece.codePointAt(0).toString(16).toUpperCase().padStart(4, "0")}`);
  });
}

export function argumentList(given) {
  const rows = Object.entries(given ?? {}).map(([name, value]) => {
    const text = typeof value === "string" && value ? value : JSON.stringify(value, null, 2);
    return h("div", h("dt", visible(name)), h("dd", visible(text)));
  });
  return h("dl.arguments", rows);
}
