// The chat panel. Typed turns go over HTTP until the microphone opens a session, which then carries both kinds.

import { events, request, requestId } from "./api.js";
import { Reply, Turn, clearConversation, history } from "./conversation.js";
import { $, reporting } from "./dom.js";
import { record } from "./microphone.js";
import { allowSound } from "./player.js";
import { Session } from "./realtime.js";

const [panel, form] = [$("#chat"), $("#chat form")];
const { message, microphone, spoken, clear, stop } = form.elements;

let stopReply, session, releaseMicrophone;

const isSpoken = () => spoken.checked && !spoken.parentElement.hidden;

function stopAll() {
  stopReply?.();
  session?.stop();
}

async function ask(text) {
  const [question, reply, abort] = [new Turn("user", text), new Reply(), new AbortController()];
  stopReply = () => {
    abort.abort();
    reply.stop("stopped");
  };
  const speech = isSpoken() && { modalities: ["text", "audio"], audio: { format: "pcm16" } };
  try {
    const body = { messages: history(), stream: true, ...speech };
    const response = await request("v1/chat/completions", { body, signal: abort.signal });
    reply.follow(requestId(response));
    for await (const { choices } of events(response, ({ choices }) => choices[0].finish_reason)) {
      const [{ delta, finish_reason }] = choices;
      reply.write(delta.content);
      reply.play(delta.audio?.data);
      if (finish_reason) reply.end(finish_reason);
    }
  } catch (error) {
    if (abort.signal.aborted) return;
    reply.fail(error.message);
    // The question goes back to the box, to be mended or sent again.
    [question, reply].forEach((turn) => turn.forget());
    message.value ||= text;
  }
}

form.onsubmit = reporting(panel, () => {
  const text = message.value.trim();
  message.value = "";
  if (!text) return;
  stopAll();
  if (isSpoken()) allowSound();
  return session ? session.ask(text) : ask(text);
});

function showLevel(piece) {
  const peak = piece.reduce((most, sample) => Math.max(most, Math.abs(sample)), 0);
  microphone.style.setProperty("--level", Math.sqrt(peak / 32768));
}

function mute() {
  releaseMicrophone?.();
  releaseMicrophone = null;
  microphone.ariaPressed = false;
  session?.endSpeech();
}

function onSessionEnd(problem) {
  if (releaseMicrophone) onProblem(problem);
  session = null;
  mute();
}

function onProblem(problem) {
  $("#chat > .error").textContent = problem;
}

async function listen() {
  allowSound();
  releaseMicrophone = await record((piece) => {
    showLevel(piece);
    session?.hear(piece);
  }, mute);
  microphone.ariaPressed = true;
  if (session) return;
  stopAll();
  session = new Session({ spoken: isSpoken(), onProblem, onEnd: onSessionEnd });
}

let starting;
microphone.onclick = reporting(panel, () => {
  return releaseMicrophone ? mute() : (starting ??= listen().finally(() => (starting = null)));
});

clear.onclick = reporting(panel, () => {
  stopAll();
  session?.close();
  onSessionEnd("");
  clearConversation();
  message.focus();
});

stop.onclick = () => {
  stopAll();
  message.focus();
};

spoken.onchange = () => session?.setSpoken(isSpoken());

form.onkeydown = (event) => {
  if (event.key === "Escape") stopAll();
  if (event.target !== message || event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  form.requestSubmit();
};
