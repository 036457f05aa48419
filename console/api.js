// The server's API, and its key. Paths are relative, so the console also works under a proxy's prefix.

import { $ } from "./dom.js";

let asking;

function askForKey() {
  const [dialog, form] = [$("dialog"), $("dialog form")];
  $("dialog .error").textContent = sessionStorage.apiKey ? "The server refused that key." : "";
  dialog.showModal();
  return new Promise((resolve) => {
    // Nothing works without the key.
    dialog.onclose = () => asking && dialog.showModal();
    form.onsubmit = () => {
      sessionStorage.apiKey = form.key.value.trim();
      form.reset();
      asking = null;
      dialog.addEventListener("close", resolve, { once: true });
    };
  });
}

/** Resolves with a successful response, and otherwise throws the server's message. A `body` makes it a POST. */
export async function request(path, { body, method = body ? "POST" : "GET", signal } = {}) {
  const key = sessionStorage.apiKey;
  const headers = { "content-type": "application/json", ...(key && { authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { method, headers, signal, body: JSON.stringify(body) }).catch((error) => {
    throw error.name === "AbortError" ? error : new Error("The server does not answer.");
  });
  if (response.ok) return response;
  if (response.status === 401) {
    if (key === sessionStorage.apiKey) await (asking ??= askForKey());
    return request(path, { body, method, signal });
  }
  const { error } = await response.json().catch(() => ({}));
  throw new Error(error?.message ?? `The server answered ${response.status}.`);
}

export const json = async (path, options) => (await request(path, options)).json();
export const requestId = (response) => response.headers.get("x-request-id");

/** Yields server-sent events up to the one that `isLast`. A stream that ends before it has failed. */
export async function* events(response, isLast) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const broken = new Error("The connection broke before the end.");
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read().catch((error) => {
      throw error.name === "AbortError" ? error : broken;
    });
    if (done) throw broken;
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: {"))) {
      const event = JSON.parse(line.slice(6));
      if (event.error) throw new Error(event.error.message);
      yield event;
      if (isLast(event)) return;
    }
  }
}

/** A browser can set no header on a socket, so the key goes as a subprotocol. */
export function openSocket(path) {
  const key = sessionStorage.apiKey;
  const url = new URL(path, location).href.replace(/^http/, "ws");
  return new WebSocket(url, key ? ["realtime", `openai-insecure-api-key.${key}`] : ["realtime"]);
}
