// Draws a diff: a strip with a cell for each layer, and the chosen layer's details.

const STATES = {
  agrees: { sign: "✓", words: "agrees" },
  own: { sign: "✕", words: "differs by its own fault" },
  inherited: { sign: "→", words: "inherits a difference" },
  unknown: { sign: "?", words: "differs, cause unknown" },
  unmatched: { sign: "–", words: "has no match, so is not compared" },
};

let shownDiff; // The reply, with `sides`, the names of the two sides, and `chosen`, a place in the strip

function stateOf(layer) {
  if (layer.matched == null) return "unmatched";
  if (layer.count === 0) return "agrees";
  if (layer.own_count == null) return "unknown";
  return layer.own_count > 0 ? "own" : "inherited";
}

const isDifferent = (layer) => !["agrees", "unmatched"].includes(stateOf(layer));
const layerName = (layer) => `${layer.tensor} (${layer.op}, node ${layer.node})`;
const howMany = (layer) => `${grouped(layer.count)} of ${counted(layer.size, "element")} ${verb(layer.count, "differ")}`;

function diffVerdict({ first, layers }, tolerant) {
  const matched = layers.filter((layer) => layer.matched != null).length;
  const left = layers.length - matched;
  const rest = left ? ` ${counted(left, "layer")} ${left === 1 ? "has no match, and was" : "have no match, and were"} not compared.` : "";
  if (!matched) return ["No layer has a match on the other side, so nothing was compared.", "bad"];
  if (!first) {
    const subject = matched === 1 ? "The one layer that was compared agrees" : `All ${grouped(matched)} layers that were compared agree`;
    return [`${subject}, ${tolerant ? "within the tolerance" : "bit for bit"}.${rest}`, "good"];
  }
  const differing = layers.filter(isDifferent).length;
  const rule = first.rule ? ` ${first.rule.replace(/\.?$/, ".")}` : "";
  const all = `In all, ${grouped(differing)} of ${counted(matched, "compared layer")} ${verb(differing, "differ")}.`;
  return [`The first difference is in ${layerName(first)}${first.count ? `: ${howMany(first)}` : ""}.${rule} ${all}${rest}`, "bad"];
}

function layerCell(layer, isFirst) {
  const state = stateOf(layer);
  const cell = element("button", `layer ${state}${isFirst ? " first" : ""}`, STATES[state].sign);
  cell.title = cell.ariaLabel = `${layerName(layer)} ${STATES[state].words}${isFirst ? "; the first difference" : ""}`;
  return Object.assign(cell, { type: "button", tabIndex: -1, ariaPressed: "false" });
}

function legendItems(layers) {
  return Object.entries(STATES).map(([state, { sign, words }]) => {
    const count = layers.filter((layer) => stateOf(layer) === state).length;
    return element("li", "", Object.assign(element("span", `layer ${state}`, sign), { ariaHidden: "true" }), `${words}: ${grouped(count)}`);
  });
}

// A bar for each run of elements, as tall as the share of them that differs.
function spreadMap({ spread, size, shape }) {
  const startOf = (run) => Math.floor((run * size) / spread.length);
  const at = (place) => bracketed(indexAt(place, shape));
  const most = Math.max(...spread);
  const bars = spread.map((count, run) => {
    const bar = element("span", count ? "some" : "");
    bar.style.setProperty("--share", count / most);
    bar.title = `${at(startOf(run))} to ${at(startOf(run + 1) - 1)}: ${grouped(count)} ${verb(count, "differ")}`;
    return bar;
  });
  const [from, to] = [startOf(spread.findIndex(Boolean)), startOf(spread.findLastIndex(Boolean) + 1) - 1];
  const where = from === to ? `The difference is at ${at(from)}.` : `All differences lie between ${at(from)} and ${at(to)}.`;
  const run = size === spread.length ? "one element" : `${size % spread.length ? "about " : ""}${counted(Math.round(size / spread.length), "element")}`;
  return element("figure", "",
    Object.assign(element("div", "spread", ...bars), { role: "img", ariaLabel: `A map of the differences. ${where}` }),
    element("div", "ends", element("span", "", at(0)), element("span", "", at(size - 1))),
    element("figcaption", "", `${where} Each bar stands for ${run}, in row-major order; the tallest has ${grouped(most)} that ${verb(most, "differ")}.`));
}

function placesTable({ places, count, dtype }, sides) {
  const row = (tag, texts) => element("tr", "", ...texts.map((text) => element(tag, "", text)));
  const caption = places.length < count ? `The first ${places.length} of ${grouped(count)} that differ` : "Every element that differs";
  const rows = places.map(({ index, value, other }) => row("td", [bracketed(index), numberText(value, dtype), numberText(other, dtype)]));
  return element("table", "places", element("caption", "", caption),
    element("thead", "", row("th", ["Index", ...sides])), element("tbody", "", ...rows));
}

function layerDetails(layer, sides) {
  const own = layer.own_count === 0 ? "no element differs" : layer.own_count && howMany({ ...layer, count: layer.own_count });
  const facts = [
    ["Tensor", `${layer.dtype}, shape ${bracketed(layer.shape)}`],
    ["Compared with", layer.matched != null && `${layer.matched} in ${sides[1]}`],
    ["Result", layer.count > 0 && howMany(layer)],
    ["Largest difference", layer.count > 0 && layer.max_abs != null && numberText(layer.max_abs, layer.dtype)],
    ["Given the other side's inputs", (isDifferent(layer) || layer.own_count > 0) && own],
    ["Why", layer.rule],
  ].filter(([, text]) => text);
  return [
    element("div", "",
      element("h2", "", `${layerName(layer)} ${STATES[stateOf(layer)].words}`),
      element("dl", "", ...facts.flatMap(([term, text]) => [element("dt", "", term), element("dd", "", text)])),
      ...(layer.spread?.some(Boolean) ? [spreadMap(layer)] : [])),
    ...(layer.places?.length ? [placesTable(layer, sides)] : []),
  ];
}

// The nearest layer that differs and is not known to have inherited that.
function faultBeside(step) {
  const isFault = (layer) => ["own", "unknown"].includes(stateOf(layer));
  const { layers, chosen } = shownDiff;
  if (step > 0) return layers.findIndex((layer, place) => place > chosen && isFault(layer));
  return layers.findLastIndex((layer, place) => place < chosen && isFault(layer));
}

// The strip is one stop for Tab, however long it is. The arrow keys move within it.
function chooseLayer(place) {
  const cells = byId("strip").children;
  Object.assign(cells[shownDiff.chosen], { tabIndex: -1, ariaPressed: "false" });
  Object.assign(cells[place], { tabIndex: 0, ariaPressed: "true" });
  shownDiff.chosen = place;
  byId("details").replaceChildren(...layerDetails(shownDiff.layers[place], shownDiff.sides));
  byId("earlier").disabled = faultBeside(-1) < 0;
  byId("later").disabled = faultBeside(1) < 0;
  reveal(cells[place], byId("strip"));
}

function showDiff(reply, sides, tolerant) {
  const { layers, first } = reply;
  const firstPlace = layers.findIndex((layer) => layer.node === first?.node && layer.tensor === first.tensor);
  shownDiff = { layers, sides, chosen: 0 };
  byId("strip").replaceChildren(...layers.map((layer, place) => layerCell(layer, place === firstPlace)));
  byId("legend").replaceChildren(...legendItems(layers));
  byId("diff").hidden = !layers.length;
  say("verdict", ...diffVerdict(reply, tolerant));
  if (layers.length) chooseLayer(Math.max(firstPlace, 0));
}

byId("strip").addEventListener("click", ({ target }) => {
  if (target.matches("button")) chooseLayer([...byId("strip").children].indexOf(target));
});
byId("strip").addEventListener("keydown", (event) => {
  const cells = [...byId("strip").children];
  const across = cells.filter((cell) => cell.offsetTop === cells[0].offsetTop).length;
  const steps = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -across, ArrowDown: across, Home: -Infinity, End: Infinity };
  if (!(event.key in steps) || event.altKey || event.metaKey) return;
  event.preventDefault();
  chooseLayer(clamp(shownDiff.chosen + steps[event.key], 0, cells.length - 1));
  cells[shownDiff.chosen].focus();
});
byId("earlier").addEventListener("click", () => chooseLayer(faultBeside(-1)));
byId("later").addEventListener("click", () => chooseLayer(faultBeside(1)));
