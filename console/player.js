// Plays a reply's 16-bit PCM as it comes, each piece from the sample at which the last one ends.

export const RATE = 24000;
// A piece that finds the player idle starts this much later, so that the audio thread does not miss its beginning.
const LEAD_SAMPLES = 0.04 * RATE;

let context;

/** Browsers let sound begin only in answer to a click or a key. */
export function allowSound() {
  context ??= new AudioContext({ sampleRate: RATE });
  context.resume();
}

export class Player {
  #queue = new Set();
  #oddByte = "";
  #endsAt = 0;
  #samples = 0;

  constructor(onDrained) {
    this.onDrained = onDrained;
  }

  get isPlaying() {
    return this.#queue.size > 0;
  }

  get receivedMs() {
    return (this.#samples * 1000) / RATE;
  }

  /** All that is still queued lies in one stretch, which ends at `#endsAt`. */
  get heardMs() {
    const ahead = this.#samples && Math.max(0, this.#endsAt / RATE - context.currentTime);
    return Math.max(0, this.receivedMs - ahead * 1000);
  }

  /** Returns the piece's samples. */
  push(base64) {
    const bytes = this.#oddByte + atob(base64);
    const samples = new Float32Array(bytes.length >> 1);
    this.#oddByte = bytes.slice(samples.length * 2);
    if (!samples.length) return samples;
    for (let index = 0; index < samples.length; index++) {
      samples[index] = ((bytes.charCodeAt(2 * index + 1) << 24) | (bytes.charCodeAt(2 * index) << 16)) / 2 ** 31;
    }
    const buffer = new AudioBuffer({ length: samples.length, sampleRate: RATE });
    buffer.copyToChannel(samples, 0);
    const [source, now] = [new AudioBufferSourceNode(context, { buffer }), Math.ceil(context.currentTime * RATE)];
    if (this.#endsAt <= now) this.#endsAt = now + LEAD_SAMPLES;
    source.onended = () => this.#queue.delete(source) && !this.isPlaying && this.onDrained();
    source.connect(context.destination);
    source.start(this.#endsAt / RATE);
    this.#queue.add(source);
    this.#endsAt += samples.length;
    this.#samples += samples.length;
    return samples;
  }

  stop() {
    this.#queue.forEach((source) => source.stop());
    this.#queue.clear();
  }
}
