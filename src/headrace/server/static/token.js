// The bearer token: from the link or a dialog, and then kept for reloads and other tabs.

import { $ } from "./dom.js";

const KEY = `headrace.token ${location.pathname}`;
const dialog = $("#login");
let asking = null;

export const token = () => localStorage.getItem(KEY);

/** Resolves once there is a new token to try. */
export function askForToken() {
  if (!asking) {
    asking = Promise.withResolvers();
    $("#refused").hidden = !token();
    dialog.showModal();
  }
  return asking.promise;
}

function changed() {
  $("#forget").hidden = !token();
  dialog.close();
  asking?.resolve();
  asking = null;
}

function keep(given) {
  if (/^[ -~]+$/.test(given)) localStorage.setItem(KEY, given);
  changed();
}

function takeFromLink() {
  if (!location.hash.startsWith("#token=")) return;
  // In a token, `+` and `&` stand for themselves.
  keep(new URLSearchParams(location.hash.slice(1).replace(/[+&]/g, encodeURIComponent)).get("token"));
  history.replaceState(null, "", location.pathname + location.search);
}

dialog.onsubmit = (event) => {
  event.preventDefault();
  keep(event.target[0].value.trim().replace(/^http\S*#token=/, ""));
  event.target.reset();
};
dialog.oncancel = (event) => event.preventDefault();
$("#forget").onclick = () => {
  localStorage.removeItem(KEY);
  location.reload();
};
addEventListener("storage", (event) => event.key === KEY && changed());
addEventListener("hashchange", takeFromLink);
changed();
takeFromLink();
