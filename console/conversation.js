// The one conversation that the keyboard and the microphone both add to, and how its turns look.

import { $, duration, fact, html } from "./dom.js";
import { Player } from "./player.js";
import { showTrace, traceButton } from "./trace.js";

const log = $("#turns");
const NOTES = { length: "cut at its token limit", stopped: "stopped", interrupted: "interrupted" };

let turns = [];

export const history = () => turns.filter(({ text }) => text).map(({ role, text }) => ({ role, content: text }));

export function clearConversation() {
  turns = [];
  log.replaceChildren();
}

// The log follows new text, unless the reader has scrolled back.
let following = true;
let lastTop = 0;
log.onscroll = () => {
  following = log.scrollHeight - log.scrollTop - log.clientHeight < 24 || (following && log.scrollTop >= lastTop);
  lastTop = log.scrollTop;
};
const follow = () => following && log.scrollTo(0, log.scrollHeight);
new MutationObserver(follow).observe(log, { childList: true, subtree: true });
new ResizeObserver(follow).observe(log);

export class Turn {
  text = "";
  words = html("p", { class: "words", dir: "auto" });

  constructor(role, text = "") {
    this.role = role;
    this.element = html("article", { class: `turn ${role}`, "aria-label": role }, this.words);
    this.setText(text);
    turns.push(this);
    following = true;
    log.append(this.element);
  }

  setText(text) {
    this.words.textContent = this.text = text;
  }

  /** It stays in view, but the model hears no more of it. */
  forget() {
    turns = turns.filter((turn) => turn !== this);
  }

  remove() {
    this.forget();
    this.element.remove();
  }
}

export class Reply extends Turn {
  facts = html("footer", { class: "facts" });
  player = new Player(() => this.#showActivity());
  isOpen = true;

  /** Its times count from `askedAt`. */
  constructor(askedAt = performance.now()) {
    super("assistant");
    this.askedAt = askedAt;
    this.element.append(this.facts);
    this.#showActivity();
  }

  get isActive() {
    return this.isOpen || this.player.isPlaying;
  }

  #showActivity() {
    this.element.ariaBusy = this.isOpen;
    this.element.classList.toggle("active", this.isActive);
    $("#chat [name=stop]").hidden = !log.querySelector(".active");
  }

  #time(label) {
    this.facts.append(fact(label, duration(performance.now() - this.askedAt)));
  }

  /** The request's trace comes up, and grows with the reply. */
  follow(requestId) {
    showTrace((this.requestId = requestId));
  }

  write(text) {
    if (!this.isOpen || !text) return;
    if (!this.text) this.#time("first token");
    this.text += text;
    this.words.append(text);
  }

  play(base64) {
    if (!this.isOpen || !base64) return;
    if (!this.player.receivedMs) this.#time("first audio");
    this.player.push(base64);
  }

  /** No more will come. What is queued plays on. */
  end(reason) {
    if (NOTES[reason]) this.facts.append(html("em", {}, NOTES[reason]));
    if (this.isOpen && this.requestId) this.facts.append(traceButton(this.requestId));
    this.isOpen = false;
    this.#showActivity();
  }

  stop(reason) {
    if (!this.isActive) return;
    this.player.stop();
    this.end(reason);
  }

  fail(message) {
    this.facts.before(html("p", { class: "error", role: "alert" }, message));
    this.end();
  }

  /** Keeps only the words that were heard, and strikes out the rest. */
  truncate(heard) {
    const whole = this.words.textContent.trimStart();
    this.setText(heard.trim());
    if (whole.startsWith(this.text)) this.words.append(html("del", {}, whole.slice(this.text.length)));
  }
}
