// Places a pipeline's stages in layers, so that every edge points onward and passes behind no stage.

/** `stages` come after those that feed them. Returns the layers of cells, and each edge as the cells along it. */
export function layOut(stages, edges) {
  const [layers, cells] = [[], new Map()];
  function place(feeders, name) {
    const cell = { name, feeders, layer: Math.max(0, ...feeders.map(({ layer }) => layer + 1)) };
    (layers[cell.layer] ??= []).push(cell);
    return cell;
  }
  for (const { name } of stages) {
    const feeders = edges.filter(([, to]) => to === name).map(([from]) => cells.get(from));
    cells.set(name, place(feeders, name));
  }
  // An edge that skips a layer has an empty cell there to pass through.
  const routes = edges.map(([from, to]) => {
    const [route, end] = [[cells.get(from)], cells.get(to)];
    while (route.at(-1).layer + 1 < end.layer) route.push(place([route.at(-1)]));
    end.feeders[end.feeders.indexOf(route[0])] = route.at(-1);
    return [...route, end];
  });
  // Cells keep the order of what feeds them, so few edges cross.
  const pull = ({ feeders }) => feeders.reduce((sum, { position }) => sum + position / feeders.length, 0);
  for (const layer of layers) {
    layer.sort((one, other) => pull(one) - pull(other));
    layer.forEach((cell, index) => (cell.position = (index + 0.5) / layer.length));
  }
  return { layers, routes };
}
