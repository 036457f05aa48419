// Recent requests, and the choice of the one whose trace is shown.

import { json } from "./api.js";
import { $, count, duration, html, save, showList } from "./dom.js";
import { Waterfall } from "./waterfall.js";

const [list, section, facts, empty, tools] = ["#requests", ...["", " .facts", " .empty", " .actions"].map((part) => `#trace${part}`)].map($);
const MAX_LISTED = 50;
// The stages report their messages a little after a request ends.
const SETTLE_MS = 800;

let shown = {};
let stages;

/** What a request made, by the actors that it visited. */
function kindOf(route) {
  const has = (actor) => stages.some((stage) => stage.actor === actor && route.includes(stage.name));
  if (has("diffusion")) return "pictures";
  if (has("thinker")) return has("talker") ? "spoken chat" : "chat";
  return has("talker") ? "speech" : "transcription";
}

function createRequest({ id, started_at, seconds, outcome, stages: route }) {
  return html(
    "button",
    { title: `${id}: ${route.join(", ")}`, click: () => showTrace(id, true) },
    html("b", { class: "kind" }, kindOf(route)),
    html("b", {}, duration(seconds * 1000)),
    html("time", {}, new Date(started_at * 1000).toLocaleTimeString([], { hourCycle: "h23" })),
    html("span", { class: "outcome", "data-outcome": outcome }, outcome),
  );
}

function markShown() {
  for (const element of list.children) element.ariaCurrent = element.dataset.id === shown.id;
}

export async function refreshRequests(pipeline) {
  stages = pipeline.stages;
  const { data } = await json("v1/traces");
  showList(list, data.slice(0, MAX_LISTED), createRequest);
  if (!shown.id && data.length) showTrace(data[0].id);
  markShown();
}

async function load(choice) {
  const trace = await json(`v1/traces/${encodeURIComponent(choice.id)}`).catch((error) => ({ error }));
  const messages = (trace.traceEvents ?? []).filter(({ args }) => args?.from);
  if (choice !== shown || messages.length === choice.waterfall?.length) return;
  choice.trace = trace;
  choice.waterfall = messages.length ? new Waterfall(messages, stages.map(({ name }) => name)) : null;
  $("#waterfall").replaceChildren(...(choice.waterfall?.elements ?? []));
  facts.replaceChildren(html("b", {}, choice.id), html("span", {}, count(messages.length, "message")));
  empty.textContent = trace.error?.message ?? "No stage sent a message for this request.";
  tools.hidden = !choice.waterfall;
  section.ariaBusy = false;
}

async function showTrace(id, reveal) {
  const choice = (shown = { id });
  section.ariaBusy = true;
  markShown();
  await load(choice);
  if (reveal) section.scrollIntoView({ block: "nearest" });
  setTimeout(() => choice === shown && load(choice), SETTLE_MS);
}

export function traceButton(id) {
  const click = () => showTrace(id, true).then(() => section.focus({ preventScroll: true }));
  return html("button", { class: "link", click }, "Trace");
}

/** For a request that this page has just made: its trace comes up unasked, unless another is chosen first. */
export function offerTrace(id) {
  const before = shown;
  setTimeout(() => (shown === before || !before.id) && showTrace(id), SETTLE_MS);
  return traceButton(id);
}

tools.onclick = ({ target: { name } }) => {
  if (name === "save") save(new Blob([JSON.stringify(shown.trace)]), `trace-${shown.id}.json`);
  else if (name) shown.waterfall?.zoom({ in: 0.5, out: 2, fit: Infinity }[name]);
};
