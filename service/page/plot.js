// The plot of own and accumulated loss by layer, and the list of the worst layers.

const MOST_RANKED = 5;
const AXIS_STEPS = 4;
const REACH_PX = 8; // Where bars are too thin to hit, a click takes the tallest this near.

// Round ratios from the top of the axis, which is the worst, to its foot, which is better than any that loses.
function axisTicks(ratios) {
  const top = Math.floor(Math.min(...ratios) / 5) * 5;
  const step = Math.ceil((Math.max(...ratios) + 2 - top) / AXIS_STEPS / 5) * 5;
  return Array.from({ length: AXIS_STEPS + 1 }, (_, tick) => top + tick * step);
}

// Each layer is one unit wide, and the plot is one unit high.
function drawCurves(layers, ticks) {
  const down = (ratio) => Math.min(1, (ratio - ticks[0]) / (ticks.at(-1) - ticks[0]));
  const bars = layers.map(({ own_sqnr_db: ratio }, place) => (loses(ratio) ? `M${place + 0.2},1V${down(ratio)}h0.6V1z` : ""));
  const points = layers.flatMap(({ sqnr_db: ratio }, place) => (ratio == null ? [] : [`${place + 0.5},${down(ratio)}`]));
  byId("curves").setAttribute("viewBox", `0 0 ${layers.length} 1`);
  byId("curves").replaceChildren(
    svgElement("path", { class: "rules", d: ticks.map((tick) => `M0,${down(tick)}H${layers.length}`).join("") }),
    svgElement("path", { id: "cursor" }),
    svgElement("path", { class: "bars", d: bars.join("") }),
    svgElement("path", { class: "line", d: `M${points[0]}L${points.join(" ")}` }));
}

function rankedItem(layer, place) {
  const button = element("button", "", element("span", "", shortName(layer)), " ", element("b", "", decibels(layer.own_sqnr_db)));
  button.addEventListener("click", () => showLayer(place));
  return element("li", "", Object.assign(button, { type: "button", value: place }));
}

function drawLoss(layers, worst) {
  const ratios = layers.flatMap((layer) => [layer.sqnr_db, layer.own_sqnr_db]).filter(loses);
  byId("loss").hidden = !ratios.length;
  if (!ratios.length) return;
  const ticks = axisTicks(ratios);
  drawCurves(layers, ticks);
  byId("ticks").replaceChildren(...ticks.map((tick) => element("span", "", `${tick} dB`)));
  byId("nodes").replaceChildren(...[layers[0], layers.at(-1)].map(({ node }) => element("span", "", `node ${node}`)));
  byId("layer").max = layers.length - 1;
  byId("ranking").hidden = !worst.length;
  byId("worst").replaceChildren(...worst.slice(0, MOST_RANKED).map((layer) => rankedItem(layer, layers.indexOf(layer))));
}

function markInPlot(layer, place) {
  const losses = `Own loss: ${lossText(layer.own_sqnr_db)}. Accumulated loss: ${lossText(layer.sqnr_db)}`;
  const words = layer.matched == null ? ` ${STATES.unmatched.words}` : `. ${losses}`;
  Object.assign(byId("layer"), { value: place, ariaValueText: shortName(layer) + words });
  byId("cursor").setAttribute("d", `M${place + 0.5},0V1`);
  for (const button of byId("worst").querySelectorAll("button")) button.ariaPressed = Number(button.value) === place;
}

byId("layer").addEventListener("input", ({ target }) => chooseLayer(target.valueAsNumber));
byId("curves").addEventListener("click", ({ clientX }) => {
  const [{ layers }, { left, width }] = [shownDiff, byId("curves").getBoundingClientRect()];
  const placeAt = (x) => clamp(Math.floor(((x - left) / width) * layers.length), 0, layers.length - 1);
  const rank = (place) => layers[place].own_sqnr_db ?? NO_LOSS_DB + (layers[place].matched == null ? 2 : 1);
  const reach = width / layers.length < REACH_PX ? REACH_PX : 0;
  let best = placeAt(clientX);
  for (let place = placeAt(clientX - reach); place <= placeAt(clientX + reach); place++) if (rank(place) < rank(best)) best = place;
  byId("layer").focus({ preventScroll: true });
  showLayer(best);
});
