// Runs on the audio thread, and turns the microphone's samples into 40 ms pieces of 16-bit PCM at the API's rate.
// Not every browser can give a microphone to a context of another rate, so each sample is the mean of its span.

class Capture extends AudioWorkletProcessor {
  sum = 0;
  summed = 0;
  phase = 0;
  filled = 0;

  constructor({ processorOptions: { rate } }) {
    super();
    this.step = rate / sampleRate;
    this.piece = new Int16Array(rate * 0.04);
  }

  process([[samples = []]]) {
    for (const sample of samples) {
      this.sum += sample;
      this.summed++;
      if ((this.phase += this.step) < 1) continue;
      for (; this.phase >= 1; this.phase--) {
        this.piece[this.filled++] = Math.max(-1, Math.min(1, this.sum / this.summed)) * 32767;
        if ((this.filled %= this.piece.length) === 0) this.port.postMessage(this.piece);
      }
      this.sum = this.summed = 0;
    }
    return true;
  }
}

registerProcessor("capture", Capture);
