// The microphone, as pieces of 16-bit PCM.

import { RATE } from "./player.js";

const PROBLEMS = {
  NotAllowedError: "The browser denies this page the microphone. Allow it in the site’s settings.",
  NotFoundError: "The browser finds no microphone.",
};

/** Resolves with a function that lets go of the microphone. `onLost` is called if it is unplugged. */
export async function record(onPiece, onLost) {
  if (!isSecureContext) throw new Error("Browsers give the microphone only to pages on localhost or HTTPS.");
  // This is ready before the microphone is, so that the first word is not lost.
  const context = new AudioContext();
  await context.audioWorklet.addModule(new URL("capture.js", import.meta.url));
  const options = { numberOfOutputs: 0, channelCount: 1, channelCountMode: "explicit" };
  const capture = new AudioWorkletNode(context, "capture", { ...options, processorOptions: { rate: RATE } });
  // Without echo cancellation, a reply from the loudspeaker would interrupt itself.
  const stream = await navigator.mediaDevices.getUserMedia({ audio: { echoCancellation: true } }).catch((error) => {
    context.close();
    throw new Error(PROBLEMS[error.name] ?? `The microphone does not start: ${error.message}`);
  });
  const [track] = stream.getTracks();
  capture.port.onmessage = ({ data }) => onPiece(data);
  context.createMediaStreamSource(stream).connect(capture);
  track.onended = onLost;
  return () => {
    capture.port.close();
    track.stop();
    context.close();
  };
}
