// The live stage graph: a card for each stage, and a cable for each edge.

import { $, count, html, setText, size, svg } from "./dom.js";
import { layOut } from "./layout.js";

const graph = $("#graph");
const HISTORY_LENGTH = 40;
const FIGURES = {
  busy: "The share of the last seconds in which it computed",
  running: "Requests that it works on, of those that it can hold",
  waiting: "Requests that wait for their turn",
  queued: "Input that it has not yet taken",
  stalls: "Waits for credit so far, and requests that wait for it now",
};

let shape, cards, cables;

const sum = (rows, field) => rows.reduce((total, row) => total + row[field], 0);

function createLamp({ replica, pid, state, running }) {
  const light = state !== "ready" ? "warning" : running ? "working" : "ready";
  return html("i", { class: `lamp ${light}`, title: `${replica}, pid ${pid}: ${state}, ${running} running` });
}

function createCard({ name, actor, model }) {
  const [history, curve] = [Array(HISTORY_LENGTH).fill(0), svg("path")];
  const replicas = html("div", { class: "replicas" });
  const values = Object.fromEntries(Object.keys(FIGURES).map((label) => [label, html("dd")]));
  const figure = ([label, title]) => html("div", { title }, html("dt", {}, label), values[label]);
  const element = html(
    "article",
    { class: "stage", "aria-label": name },
    html("h3", { title: name }, name),
    html("p", { class: "model", title: model ?? actor }, model?.split("/").findLast(Boolean) ?? "no model"),
    svg("svg", { class: "scope", viewBox: `0 0 ${HISTORY_LENGTH - 1} 1`, preserveAspectRatio: "none" }, curve),
    html("dl", {}, ...Object.entries(FIGURES).map(figure)),
    replicas,
  );

  function update(rows, isBottleneck) {
    const share = sum(rows, "busy") / rows.length || 0;
    history.push(share);
    history.shift();
    const points = history.map((value, x) => `L${x} ${1 - value * 0.95}`).join("");
    curve.setAttribute("d", `M-1 2V1${points}H${HISTORY_LENGTH}V2`);
    element.style.setProperty("--busy", share);
    setText(values.busy, `${Math.round(share * 100)}%`);
    const [waiting, paused] = [sum(rows, "waiting"), sum(rows, "paused")];
    setText(values.running, `${sum(rows, "running")}/${sum(rows, "capacity")}`);
    setText(values.waiting, `${waiting}`);
    setText(values.queued, size(sum(rows, "queued_bytes")));
    setText(values.stalls, sum(rows, "stalls") + (paused ? `, ${paused} now` : ""));
    values.waiting.classList.toggle("held", waiting > 0);
    values.stalls.classList.toggle("held", paused > 0);
    const ready = rows.filter(({ state }) => state === "ready").length;
    const draining = ready < rows.length ? `, ${rows.length - ready} draining` : "";
    replicas.replaceChildren(...rows.map(createLamp), rows.length ? count(ready, "replica") + draining : "no replica");
    element.classList.toggle("down", !ready);
    element.classList.toggle("bottleneck", isBottleneck);
  }
  return { element, update };
}

/** The style sheet lays the layers across or, where there is no room, downward. The cables follow. */
function drawCables() {
  const isDownward = getComputedStyle(graph).flexDirection === "column";
  const point = (along, across) => (isDownward ? `${across} ${along}` : `${along} ${across}`);
  function extent({ element: { offsetLeft: x, offsetTop: y, offsetWidth: width, offsetHeight: height } }) {
    return isDownward ? [y, y + height, x + width / 2] : [x, x + width, y + height / 2];
  }
  for (const { route, path } of cables) {
    const extents = route.map(extent);
    const curves = extents.slice(1).map(([start, end, across], index) => {
      const [, from, fromAcross] = extents[index];
      const middle = (from + start) / 2;
      const onward = route[index + 1].name ? "" : `L${point(end, across)}`;
      return `C${point(middle, fromAcross)} ${point(middle, across)} ${point(start, across)}${onward}`;
    });
    path.setAttribute("d", `M${point(extents[0][1], extents[0][2])}${curves.join("")}`);
  }
}

function build(stages, edges) {
  const { layers, routes } = layOut(stages, edges);
  cards = new Map(stages.map((stage) => [stage.name, createCard(stage)]));
  layers.flat().forEach((cell) => (cell.element = cards.get(cell.name)?.element ?? html("div")));
  cables = routes.map((route) => {
    const [from, to] = [route[0].name, route.at(-1).name];
    const path = svg("path", { "marker-end": "url(#arrow)" }, svg("title", {}, `${from} feeds ${to}`));
    return { route, from, to, path };
  });
  const marker = { id: "arrow", viewBox: "-6 -4 6 8", orient: "auto", markerWidth: 4, markerHeight: 5 };
  const arrow = svg("marker", marker, svg("polygon", { points: "0,0 -6,-4 -6,4" }));
  graph.replaceChildren(
    svg("svg", { class: "cables" }, arrow, ...cables.map(({ path }) => path)),
    ...layers.map((layer) => html("div", { class: "layer" }, ...layer.map(({ element }) => element))),
  );
}

export function showGraph({ data, stages, edges, bottleneck }) {
  if (shape !== (shape = JSON.stringify([stages, edges]))) build(stages, edges);
  const rows = (name) => data.filter(({ stage }) => stage === name);
  cards.forEach((card, name) => card.update(rows(name), name === bottleneck));
  for (const { from, to, path } of cables) {
    const flows = sum(rows(from), "running") && sum(rows(to), "running");
    path.setAttribute("class", flows ? (sum(rows(from), "paused") ? "stalled" : "flowing") : "");
  }
  drawCables();
}

new ResizeObserver(() => cables && drawCables()).observe(graph);
