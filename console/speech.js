// The speech panel. It plays PCM as it comes. A download asks again with the same seed, so it holds what was heard.

import { events, json, request, requestId } from "./api.js";
import { $, duration, fact, html, reporting, save } from "./dom.js";
import { Player, RATE, allowSound } from "./player.js";
import { showTrace, traceButton } from "./trace.js";

const [panel, form, take, facts] = [$("#speech"), $("#speech form"), $("#take"), $("#take .facts")];
const { input, voice, speed, factor, format, stop, download } = form.elements;
const BARS = 96;
const SAMPLES_PER_PEAK = RATE / 100;

let seed = 0;
let stopTake;

export async function loadVoices() {
  if (voice.length) return;
  const { voices } = await json("v1/audio/voices");
  voice.replaceChildren(...voices.map((name) => new Option(name)));
}

const fields = () => ({ input: input.value, voice: voice.value || null, speed: speed.valueAsNumber, seed });

function drawWaveform(peaks) {
  const bars = Array.from({ length: BARS }, (_, bar) => {
    const [from, to] = [Math.floor((bar * peaks.length) / BARS), Math.ceil(((bar + 1) * peaks.length) / BARS)];
    const peak = Math.max(0.015, ...peaks.slice(from, to));
    return `M${bar + 0.2} ${-peak}h.6V${peak}h-.6z`;
  });
  take.querySelectorAll("path").forEach((path) => path.setAttribute("d", bars.join("")));
}

async function speak() {
  stopTake?.();
  allowSound();
  seed = Math.floor(Math.random() * 2 ** 31);
  const [abort, askedAt, peaks] = [new AbortController(), performance.now(), []];
  const timeOf = (label) => fact(label, duration(performance.now() - askedAt));
  let isOpen = true;
  const player = new Player(() => (stop.hidden = !isOpen));
  stopTake = () => {
    abort.abort();
    player.stop();
    stop.hidden = true;
  };
  (function showPlayhead() {
    if (abort.signal.aborted) return;
    take.style.setProperty("--heard", player.heardMs / player.receivedMs || 0);
    if (isOpen || player.isPlaying) requestAnimationFrame(showPlayhead);
  })();
  [take.hidden, stop.hidden] = [true, false];
  try {
    const body = { ...fields(), response_format: "pcm", stream_format: "sse" };
    const response = await request("v1/audio/speech", { body, signal: abort.signal });
    showTrace(requestId(response));
    for await (const event of events(response, ({ type }) => type === "speech.audio.done")) {
      if (!event.audio) {
        const cut = event.finish_reason === "length" ? html("em", {}, "cut at the talker’s limit") : "";
        facts.append(fact("length", duration(player.receivedMs)), timeOf("made in"), cut);
        facts.append(traceButton(requestId(response)));
        continue;
      }
      if (take.hidden) facts.replaceChildren(timeOf("first audio"));
      const samples = player.push(event.audio);
      for (let start = 0; start < samples.length; start += SAMPLES_PER_PEAK) {
        peaks.push(Math.max(...samples.subarray(start, start + SAMPLES_PER_PEAK)));
      }
      drawWaveform(peaks);
      take.hidden = false;
    }
  } finally {
    isOpen = false;
    if (!abort.signal.aborted) stop.hidden = !player.isPlaying;
  }
}

async function saveFile() {
  if (!form.reportValidity()) return;
  const response_format = format.value;
  const response = await request("v1/audio/speech", { body: { ...fields(), response_format } });
  const file = await response.blob().catch(() => Promise.reject(new Error("The file broke off before its end.")));
  save(file, `speech.${response_format}`);
}

form.onsubmit = reporting(panel, speak);
download.onclick = reporting(panel, () => {
  if (download.ariaBusy) return;
  download.ariaBusy = true;
  return saveFile().finally(() => (download.ariaBusy = null));
});
stop.onclick = () => {
  stopTake();
  form.querySelector(".primary").focus();
};
speed.oninput = () => (factor.value = `${speed.valueAsNumber.toFixed(2)}×`);
