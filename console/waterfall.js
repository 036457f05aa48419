// A request's messages on one time axis, with a lane for each edge. Those in view step down their lane in order.
// A lane has one path for each phase, so the page has as few elements for thousands of messages as for ten.

import { count, duration, fact, html, size, svg } from "./dom.js";

const PHASES = ["credit", "compute", "wire", "queue"];
const [WIDTH, HEIGHT, MIN_BAR_WIDTH] = [1000, 44, 3];
const MIN_SPAN_US = 50;
const HINT = "A lane’s times are means. Point at a bar for its own, or step with ← and →. Drag or press + to zoom.";

const clamp = (value, low, high) => Math.max(low, Math.min(high, value));
const total = (messages, field) => messages.reduce((sum, { args }) => sum + args[field], 0);
const round = (value) => Math.round(value * 100) / 100;
const box = (x, y, width, height) => `M${round(x)} ${round(y)}h${round(width)}v${round(height)}H${round(x)}z`;

function meanTimes(messages) {
  const mean = (phase) => duration(total(messages, `${phase}_us`) / messages.length / 1000);
  const facts = PHASES.map((phase) => html("span", { class: `phase ${phase}` }, fact(phase, mean(phase))));
  return html("span", { class: "facts phases" }, ...facts);
}

export class Waterfall {
  #axis = html("div", { class: "axis", "aria-hidden": true });
  #readout = html("p", { class: "readout facts", role: "status" }, HINT);
  #lanes;
  #chosen;

  /** The lanes follow the order of `stages`. */
  constructor(messages, stages) {
    const place = ({ args }) => stages.indexOf(args.from);
    messages.sort((one, other) => place(one) - place(other) || one.ts + one.dur - other.ts - other.dur);
    this.length = messages.length;
    this.end = messages.reduce((end, { ts, dur }) => Math.max(end, ts + dur), MIN_SPAN_US);
    const edges = Map.groupBy(messages, ({ args }) => `${args.from} → ${args.to}`);
    this.#lanes = [...edges].map(([name, messages]) => this.#createLane(name, messages));
    this.elements = [this.#axis, ...this.#lanes.map(({ element }) => element), this.#readout];
    this.#show(0, this.end);
  }

  #createLane(name, messages) {
    const [grid, cursor, ...paths] = ["grid", "cursor", ...PHASES].map((part) => svg("path", { class: part }));
    const attributes = { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none", tabindex: 0 };
    // Waits overlap each other at length, so they lie underneath.
    const layers = [grid, cursor, paths[3], ...paths.slice(0, 3)];
    const plot = svg("svg", { ...attributes, role: "application", "aria-label": `Messages of ${name}` }, ...layers);
    const bytes = size(total(messages, "bytes"));
    const amount = html("span", { class: "amount" }, `${count(messages.length, "message")}, ${bytes}`);
    const header = html("header", { class: "facts" }, html("h3", {}, name), amount, meanTimes(messages));
    const lane = { name, messages, grid, cursor, paths, element: html("div", { class: "lane" }, header, plot) };
    this.#follow(lane, plot);
    return lane;
  }

  #follow(lane, plot) {
    let dragFrom;
    const timeAt = ({ clientX }) => {
      const { left, width } = plot.getBoundingClientRect();
      return this.from + clamp((clientX - left) / width, 0, 1) * this.span;
    };
    const point = (event) => {
      const time = timeAt(event);
      if (dragFrom >= 0) return this.#highlight(this.#lanes, Math.min(dragFrom, time), Math.abs(time - dragFrom));
      // The nearest in time, and of those that overlap, the nearest in height.
      const { top, height } = plot.getBoundingClientRect();
      const distances = lane.visible.map(({ ts, dur }, row, { length }) => {
        const rise = Math.abs((row + 0.5) / length - (event.clientY - top) / height);
        return Math.max(0, ts - time, time - ts - dur) / this.span + rise / 1000;
      });
      const least = distances.reduce((least, distance) => Math.min(least, distance), Infinity);
      this.#choose(lane, lane.visible[distances.indexOf(least)]);
    };
    plot.onpointermove = point;
    plot.onpointerdown = (event) => {
      point(event);
      dragFrom = timeAt(event);
      plot.setPointerCapture(event.pointerId);
    };
    plot.onpointerup = (event) => {
      const span = Math.abs(timeAt(event) - dragFrom);
      if (span > this.span / 100) this.#show(Math.min(dragFrom, timeAt(event)), span);
    };
    plot.onlostpointercapture = () => (dragFrom = undefined);
    plot.ondblclick = () => this.zoom(Infinity);
    plot.onkeydown = (event) => {
      const [index, last] = [lane.messages.indexOf(this.#chosen), lane.messages.length - 1];
      const next = { ArrowLeft: index - 1, ArrowRight: index + 1, Home: 0, End: last }[event.key];
      const factor = { "+": 0.5, "=": 0.5, "-": 2, 0: Infinity }[event.key] ?? 1;
      if ((next === undefined && factor === 1) || event.ctrlKey || event.metaKey || event.altKey) return;
      event.preventDefault();
      const message = (this.#chosen = lane.messages[clamp(next ?? index, 0, last)]);
      if (factor !== 1 || !lane.visible.includes(message)) this.zoom(factor);
      this.#choose(lane, message);
    };
  }

  #x(time) {
    return clamp((time - this.from) / this.span, 0, 1) * WIDTH;
  }

  #highlight(lanes, from, span) {
    const d = box(this.#x(from), 0, Math.max(MIN_BAR_WIDTH, this.#x(from + span) - this.#x(from)), HEIGHT);
    this.#lanes.forEach((lane) => lane.cursor.setAttribute("d", lanes.includes(lane) ? d : ""));
  }

  #choose(lane, message) {
    if (!message) return;
    const { ts, dur, args } = (this.#chosen = message);
    this.#highlight([lane], ts, dur);
    const about = html("span", { class: "amount" }, `${args.kind}, ${size(args.bytes)}, at ${duration(ts / 1000)}`);
    this.#readout.replaceChildren(html("b", {}, `${lane.name} #${args.seq}`), about, meanTimes([message]));
  }

  get isZoomed() {
    return this.span < this.end;
  }

  /** About the chosen message, or else the middle. */
  zoom(factor) {
    const span = clamp(this.span * factor, MIN_SPAN_US, this.end);
    const middle = this.#chosen ? this.#chosen.ts + this.#chosen.dur / 2 : this.from + this.span / 2;
    this.#show(middle - span / 2, span);
  }

  #show(from, span) {
    this.span = Math.max(span, MIN_SPAN_US);
    this.from = clamp(from, 0, this.end - this.span);
    const unit = 10 ** Math.floor(Math.log10(this.span / 6));
    const step = unit * [1, 2, 5, 10].find((multiple) => this.span / (unit * multiple) <= 6);
    const [ticks, lastLabelled] = [[], this.from + this.span * 0.9];
    for (let tick = Math.ceil(this.from / step) * step; tick < lastLabelled; tick += step) ticks.push(tick);
    const label = (tick) => (step < 1e5 ? `${tick / 1e3} ms` : `${tick / 1e6} s`);
    this.#axis.replaceChildren(...ticks.map((tick) => html("span", { "--at": this.#x(tick) / WIDTH }, label(tick))));
    for (const lane of this.#lanes) {
      lane.grid.setAttribute("d", ticks.map((tick) => `M${this.#x(tick)} 0V${HEIGHT}`).join(""));
      this.#drawBars(lane);
    }
    this.#highlight([], 0, 0);
  }

  #drawBars(lane) {
    lane.visible = lane.messages.filter(({ ts, dur }) => ts + dur >= this.from && ts <= this.from + this.span);
    const [rows, shapes] = [lane.visible.length, PHASES.map(() => new Set())];
    const height = clamp((HEIGHT - 6) / rows - 1, 3, 12);
    const pitch = Math.min(height + 1, (HEIGHT - 6 - height) / (rows - 1));
    const top = (HEIGHT - height - pitch * (rows - 1)) / 2;
    lane.visible.forEach(({ ts, dur, args }, row) => {
      const [y, times] = [top + row * pitch, PHASES.map((phase) => args[`${phase}_us`])];
      // A bar that would be too thin to see takes the colour of its longest phase. Those at one spot are drawn once.
      if ((dur / this.span) * WIDTH < MIN_BAR_WIDTH) {
        const x = Math.min(Math.round(this.#x(ts)), WIDTH - MIN_BAR_WIDTH);
        return shapes[times.indexOf(Math.max(...times))].add(box(x, Math.round(y * 4) / 4, MIN_BAR_WIDTH, height));
      }
      times.reduce((start, time, phase) => {
        const [left, right] = [this.#x(start), this.#x(start + time)];
        if (right - left > 0.05) shapes[phase].add(box(left, y, right - left, height));
        return start + time;
      }, ts);
    });
    lane.paths.forEach((path, phase) => path.setAttribute("d", [...shapes[phase]].join("")));
  }
}
