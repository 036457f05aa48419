// Builds the page's elements. Strings become text nodes, and the page's policy forbids parsing any as markup.

export const $ = (selector) => document.querySelector(selector);

function fill(element, attributes = {}, ...children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    // The policy forbids the `style` attribute, but not its object.
    else if (name.startsWith("--")) element.style.setProperty(name, value);
    else element.setAttribute(name, value);
  }
  element.append(...children.filter(Boolean));
  return element;
}

export const html = (tag, ...rest) => fill(document.createElement(tag), ...rest);
export const svg = (tag, ...rest) => fill(document.createElementNS("http://www.w3.org/2000/svg", tag), ...rest);

/** Leaves equal text alone, so that a poll neither drops a selection nor is read aloud again. */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** Lists `items` by their `id`. Those that were there keep their elements, and so their focus and playback. */
export function showList(list, items, create) {
  const stale = new Map([...list.children].map((element) => [element.dataset.id, element]));
  let previous;
  for (const item of items) {
    const element = stale.get(item.id) ?? fill(create(item), { "data-id": item.id });
    if (!stale.delete(item.id)) previous ? previous.after(element) : list.prepend(element);
    element.update?.(item);
    previous = element;
  }
  stale.forEach((element) => element.remove());
}

/** Wraps an action so that its failure shows in the panel's alert. */
export const reporting = (panel, action) => async (event) => {
  const alert = panel.querySelector(":scope > [role=alert]");
  event?.preventDefault();
  alert.textContent = "";
  try {
    await action();
  } catch (error) {
    if (error.name !== "AbortError") alert.textContent = error.message;
  }
};

export function save(blob, name) {
  const href = URL.createObjectURL(blob);
  html("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

export const fact = (label, value) => html("span", {}, `${label} `, html("b", {}, value));
export const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

function scaled(value, units) {
  if (value >= 999.5 && units.length > 1) return scaled(value / 1000, units.slice(1));
  return `${value < 100 ? +value.toPrecision(3) : Math.round(value)} ${units[0]}`;
}

export const duration = (ms) => (ms ? scaled(Math.round(ms * 1000), ["µs", "ms", "s"]) : "0");
export const size = (bytes) => scaled(bytes, ["B", "kB", "MB", "GB"]);
