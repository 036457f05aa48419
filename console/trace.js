// Recent requests, and the choice of the one whose trace is shown.

import { json } from "./api.js";
import { $, count, duration, html, save, setText, showList } from "./dom.js";
import { Waterfall } from "./waterfall.js";

const [list, section] = [$("#requests"), $("#trace")];
const [facts, empty, tools] = [$("#trace .facts"), $("#trace .empty"), $("#trace .actions")];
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

function createRequest({ id, started_at, stages: route }) {
  const [length, state] = [html("b"), html("span", { class: "outcome" })];
  const time = html("time", {}, new Date(started_at * 1000).toLocaleTimeString([], { hourCycle: "h23" }));
  const attributes = { title: `${id}: ${route.join(", ")}`, click: () => showTrace(id).then(reveal) };
  const element = html("button", attributes, html("b", { class: "kind" }, kindOf(route)), length, time, state);
  element.update = ({ seconds, outcome }) => {
    setText(length, duration(seconds * 1000));
    setText(state, (state.dataset.outcome = outcome));
  };
  return element;
}

function markShown() {
  for (const element of list.children) element.ariaCurrent = element.dataset.id === shown.id;
}

export async function refreshRequests(pipeline) {
  stages = pipeline.stages;
  const { data } = await json("v1/traces");
  showList(list, data.slice(0, MAX_LISTED), createRequest);
  if (!shown.id && data.length) return showTrace(data[0].id);
  markShown();
  if (data.some(({ id, outcome }) => id === shown.id && outcome === "running")) shown.wholeAt = Date.now() + SETTLE_MS;
  // A trace that still grows holds still for someone who has zoomed in.
  if (shown.loadedAt < shown.wholeAt && !shown.waterfall?.isZoomed) await load(shown);
}

async function load(choice) {
  choice.loadedAt = Date.now();
  const trace = await json(`v1/traces/${encodeURIComponent(choice.id)}`).catch((error) => ({ error }));
  if (choice !== shown) return;
  const events = (choice.trace = trace).traceEvents ?? [];
  const messages = events.filter(({ args }) => args?.from);
  if (messages.length === choice.waterfall?.length) return;
  choice.waterfall = messages.length ? new Waterfall(messages, stages.map(({ name }) => name)) : null;
  $("#waterfall").replaceChildren(...(choice.waterfall?.elements ?? []));
  const leftOut = events.find(({ name }) => name === "request")?.args.messages_left_out;
  const failovers = events.filter(({ name }) => name === "failover");
  facts.replaceChildren(
    html("b", {}, choice.id),
    html("span", {}, count(messages.length, "message")),
    html("em", {}, leftOut && `${leftOut} more were not kept`),
    ...failovers.map(({ ts, args }) => html("em", {}, `failover at ${duration(ts / 1000)}: ${args.cause}`)),
  );
  empty.textContent = trace.error?.message ?? "No stage has reported a message of this request.";
  tools.hidden = !choice.waterfall;
  section.ariaBusy = false;
}

export function showTrace(id) {
  shown = { id, wholeAt: Date.now() + SETTLE_MS };
  section.ariaBusy = true;
  markShown();
  return load(shown);
}

const reveal = () => section.scrollIntoView({ block: "nearest" });

export function traceButton(id) {
  const click = () => showTrace(id).then(reveal).then(() => section.focus({ preventScroll: true }));
  return html("button", { class: "link", click }, "Trace");
}

tools.onclick = ({ target: { name } }) => {
  if (name === "save") save(new Blob([JSON.stringify(shown.trace)]), `trace-${shown.id}.json`);
  else if (name) shown.waterfall?.zoom({ in: 0.5, out: 2, fit: Infinity }[name]);
};
