// The video panel: a form, and the gateway's jobs, which outlast the page.

import { json, request } from "./api.js";
import { $, count, html, reporting, setText, showList } from "./dom.js";
import { showTrace, traceButton } from "./trace.js";

const [panel, form, clips] = [$("#video"), $("#video form"), $("#clips")];

// A job that was started here is played when it is done. Others' files are fetched when asked for.
const awaited = new Set();

export async function refreshClips() {
  const { data } = await json("v1/videos");
  const videos = clips.querySelectorAll("video");
  showList(clips, data, createClip);
  videos.forEach((video) => video.isConnected || URL.revokeObjectURL(video.src));
}

function createClip({ id, prompt, size, num_frames, fps, adjustments }) {
  const path = `v1/videos/${encodeURIComponent(id)}`;
  // A `video` element can send no key, and could not seek in a file that is served whole.
  const load = reporting(panel, async () => {
    const src = URL.createObjectURL(await (await request(`${path}/content`)).blob());
    const video = html("video", { src, controls: "", loop: "", playsinline: "", "aria-label": prompt });
    video.muted = video.autoplay = true;
    screen.replaceChildren(video);
    remove.before(html("a", { href: src, download: `${id}.mp4` }, "Download"));
  });
  const discard = reporting(panel, () => request(path, { method: "DELETE" }).then(refreshClips));
  const [progress, state] = [html("progress", { max: 100, "aria-label": "Progress" }), html("span")];
  const [screen, note] = [html("div", { class: "screen" }, state, progress), html("em")];
  const remove = html("button", { class: "link", click: discard });
  const about = html("span", {}, `${size}, ${count(num_frames, "frame")} at ${fps} fps`);
  const facts = html("footer", { class: "facts" }, about, note, remove);
  const element = html("article", { class: "clip" }, screen, html("p", { dir: "auto" }, prompt), facts);

  element.update = (job) => {
    const notes = adjustments.map(({ param, requested, used }) => `${param} ${requested} became ${used}`);
    setText(note, [...notes, ...(job.prompt_truncated ? ["the prompt was cut"] : [])].join(", "));
    setText(remove, job.completed_at ? "Delete" : "Cancel");
    setText(state, job.status === "queued" ? "Queued" : `Rendering, ${job.progress}%`);
    progress.value = job.progress;
    if (!job.completed_at) return;
    element.update = () => {};
    facts.append(traceButton(id.replace("video_", "")));
    if (job.error) return screen.replaceChildren(html("p", { class: "error" }, job.error.message));
    screen.replaceChildren(html("button", { click: load }, "Play"));
    if (awaited.delete(id)) load();
  };
  return element;
}

form.onsubmit = reporting(panel, async () => {
  const given = [...form.elements].filter(({ name, value }) => name && value);
  const body = Object.fromEntries(given.map(({ name, type, value }) => [name, type === "number" ? +value : value]));
  const { id } = await json("v1/videos", { body });
  awaited.add(id);
  showTrace(id.replace("video_", ""));
  await refreshClips();
});
