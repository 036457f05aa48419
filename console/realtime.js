// A session of `/v1/realtime`. It starts from the conversation so far, and adds its own turns to it.

import { openSocket } from "./api.js";
import { Reply, Turn, history } from "./conversation.js";
import { RATE } from "./player.js";

const MAX_UNSENT_BYTES = 4 << 20;

export class Session {
  #socket = openSocket("v1/realtime");
  #unsent = [];
  /** By their item's id. */
  #turns = new Map();
  #reply;
  #askedAt;
  #hearsSpeech = false;

  constructor({ spoken, onProblem, onEnd }) {
    this.onProblem = onProblem;
    this.#socket.onopen = () => this.#unsent.splice(0).forEach((text) => this.#socket.send(text));
    this.#socket.onmessage = ({ data }) => this.#handle(JSON.parse(data));
    this.#socket.onclose = ({ reason }) => {
      const problem = `The connection to the server ended${reason ? `: ${reason}` : "."}`;
      if (this.#reply?.isOpen) this.#reply.fail(problem);
      this.#turns.forEach(({ element }) => (element.ariaBusy = false));
      onEnd(problem);
    };
    this.setSpoken(spoken);
    this.#send("session.update", { session: { type: "realtime", audio: { input: { transcription: {} } } } });
    history().forEach(({ role, content }) => this.#add(role, content));
  }

  #send(type, fields) {
    const text = JSON.stringify({ type, ...fields });
    if (this.#socket.readyState === WebSocket.CONNECTING) this.#unsent.push(text);
    else if (this.#socket.bufferedAmount > MAX_UNSENT_BYTES) this.#socket.close(1000, "it fell behind the microphone");
    else if (this.#socket.readyState === WebSocket.OPEN) this.#socket.send(text);
  }

  #add(role, text) {
    const content = [{ type: role === "user" ? "input_text" : "output_text", text }];
    this.#send("conversation.item.create", { item: { type: "message", role, content } });
  }

  setSpoken(spoken) {
    this.#send("session.update", { session: { type: "realtime", output_modalities: [spoken ? "audio" : "text"] } });
  }

  ask(text) {
    new Turn("user", text);
    this.#askedAt = performance.now();
    this.#add("user", text);
    this.#send("response.create");
  }

  hear(piece) {
    this.#send("input_audio_buffer.append", { audio: btoa(String.fromCharCode(...new Uint8Array(piece.buffer))) });
  }

  /** A second of silence ends the turn of someone who mutes the microphone as they finish. */
  endSpeech() {
    for (let tenth = 0; this.#hearsSpeech && tenth < 10; tenth++) this.hear(new Int16Array(RATE / 10));
  }

  stop() {
    // A response may be under way before the server tells of it.
    this.#send("response.cancel");
    this.#cut("stopped");
  }

  close() {
    this.#socket.onmessage = this.#socket.onclose = null;
    this.#socket.close();
  }

  /** Silences the reply, and has the server forget what nobody heard. */
  #cut(reason) {
    const reply = this.#reply;
    if (!reply?.isActive) return;
    const [item_id, audio_end_ms] = [reply.itemId, Math.floor(reply.player.heardMs)];
    reply.stop(reason);
    if (!reply.isSpoken || !item_id) return;
    this.#send("conversation.item.truncate", { item_id, content_index: 0, audio_end_ms });
    this.#send("conversation.item.retrieve", { item_id });
  }

  #handle(event) {
    const [reply, turn] = [this.#reply, this.#turns.get(event.item_id ?? event.item?.id)];
    switch (event.type) {
      case "input_audio_buffer.speech_started": {
        // The server cancels the response itself.
        this.#cut("interrupted");
        const spoken = new Turn("user");
        spoken.element.classList.add("spoken");
        spoken.element.ariaBusy = this.#hearsSpeech = true;
        return this.#turns.set(event.item_id, spoken);
      }
      case "input_audio_buffer.speech_stopped":
        this.#askedAt = performance.now();
        return (turn.element.ariaBusy = this.#hearsSpeech = false);
      case "conversation.item.input_audio_transcription.completed":
        return event.transcript ? turn.setText(event.transcript) : turn.remove();
      case "conversation.item.input_audio_transcription.failed":
        // A model that hears the sound itself answers all the same.
        return event.error.code === "no_transcriber" || this.onProblem(event.error.message);
      case "response.created":
        this.#cut("interrupted");
        this.#reply = new Reply(this.#askedAt);
        return (this.#reply.isSpoken = event.response.output_modalities.includes("audio"));
      case "response.output_item.added":
        // Only now is it certain that the response has a trace.
        reply.follow(event.response_id.replace("resp_", ""));
        return this.#turns.set((reply.itemId = event.item.id), reply);
      case "response.output_text.delta":
      case "response.output_audio_transcript.delta":
        return reply.write(event.delta);
      case "response.output_audio.delta":
        return reply.play(event.delta);
      case "conversation.item.retrieved":
        return turn.truncate(event.item.content[0]?.transcript ?? "");
      case "response.done": {
        const { status, status_details } = event.response;
        if (status === "cancelled" && !reply.itemId) reply.remove();
        if (!reply.isOpen) return;
        if (status === "failed") return reply.fail(status_details?.error?.message ?? "The reply failed.");
        return reply.end({ incomplete: "length", cancelled: "stopped" }[status]);
      }
      case "error":
        if (event.error.code !== "response_cancel_not_active") this.onProblem(event.error.message);
    }
  }
}
