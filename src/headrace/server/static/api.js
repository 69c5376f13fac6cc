// Requests to the server. URLs are relative, so the app can be mounted under any prefix.

import { askForToken, token } from "./token.js";

export const sessionPath = (id) => `sessions/${encodeURIComponent(id)}`;

/** Throws an error with the server's words and `status`, or with no status if nothing answered. */
export async function request(path, options = {}) {
  for (;;) {
    const sent = token();
    const headers = { ...options.headers, ...(sent && { authorization: `Bearer ${sent}` }) };
    const response = await fetch(path, { ...options, headers }).catch((cause) => {
      throw new Error("The server cannot be reached.", { cause });
    });
    if (response.ok) return response;
    if (response.status !== 401) {
      const { error } = await response.json().catch(() => ({}));
      const { status } = response;
      throw Object.assign(new Error(error ?? `The server answered with status ${status}.`), { status });
    }
    if (token() === sent) await askForToken();
  }
}

export async function call(method, path, body) {
  const headers = { "content-type": "application/json" };
  return (await request(path, { method, headers, body: JSON.stringify(body) })).json();
}
