// Shows the panels that the pipeline can serve, and keeps the page in step with the server.

import { json } from "./api.js";
import "./chat.js";
import { $, count, setText } from "./dom.js";
import { showGraph } from "./graph.js";
import { loadVoices } from "./speech.js";
import { refreshRequests } from "./trace.js";
import { refreshClips } from "./video.js";

const POLL_MS = 500;
const tabs = [...document.querySelectorAll("[role=tab]")];
const panelOf = (tab) => $(`#${tab.getAttribute("aria-controls")}`);

function select(chosen) {
  for (const tab of tabs) {
    tab.ariaSelected = tab === chosen;
    tab.tabIndex = tab === chosen ? 0 : -1;
    panelOf(tab).hidden = tab !== chosen;
  }
}

for (const tab of tabs) {
  tab.onclick = () => select(tab);
  tab.onkeydown = ({ key }) => {
    const [shown, step] = [tabs.filter(({ hidden }) => !hidden), { ArrowLeft: -1, ArrowRight: 1 }[key]];
    if (!step) return;
    const next = shown.at((shown.indexOf(tab) + step) % shown.length);
    select(next);
    next.focus();
  };
}

function showAbilities({ data, stages, edges }) {
  const actorOf = (name) => stages.find((stage) => stage.name === name).actor;
  const has = (actor) => stages.some((stage) => stage.actor === actor);
  const feeds = (from, to) => edges.some((edge) => actorOf(edge[0]) === from && actorOf(edge[1]) === to);
  const can = {
    chat: has("thinker"),
    speech: has("talker") && !data.some((replica) => replica.replies_only),
    video: has("diffusion"),
    listening: feeds("encoder", "thinker"),
    spokenChat: feeds("thinker", "talker"),
  };
  document.querySelectorAll("[data-needs]").forEach((element) => (element.hidden = !can[element.dataset.needs]));
  tabs.forEach((tab) => (tab.hidden = !can[panelOf(tab).id]));
  const shown = tabs.filter(({ hidden }) => !hidden);
  select(shown.find((tab) => tab.ariaSelected === "true") ?? shown[0]);
  $("main").hidden = false;
}

function showStatus(state, text) {
  document.body.dataset.state = state;
  setText($("#status"), text);
}

async function refresh() {
  const pipeline = await json("v1/stages");
  const { data, stages } = pipeline;
  showAbilities(pipeline);
  showGraph(pipeline);
  const missing = stages.filter(({ name }) => !data.some(({ stage, state }) => stage === name && state === "ready"));
  await refreshRequests(pipeline);
  if (!$("#speech").hidden) await loadVoices();
  if (!$("#video").hidden) await refreshClips();
  if (missing.length) showStatus("waiting", `Waiting for ${missing.map(({ name }) => name).join(", ")}`);
  else showStatus("ready", `Ready, ${count(data.length, "replica")}`);
}

(async function poll() {
  if (!document.hidden) await refresh().catch((error) => showStatus("down", `${error.message} Trying again…`));
  setTimeout(poll, POLL_MS);
})();
