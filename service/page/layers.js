// The words for a layer, and the strip with a cell for each.

const STATES = {
  agrees: { sign: "✓", words: "agrees" },
  own: { sign: "✕", words: "differs by its own fault" },
  inherited: { sign: "→", words: "inherits a difference" },
  unknown: { sign: "?", words: "differs, and could not be run alone" },
  unmatched: { sign: "–", words: "has no match, so is not compared" },
};

const NO_LOSS_DB = 200;
const LONGEST_SHORT_NAME = 40;

function stateOf(layer) {
  if (layer.matched == null) return "unmatched";
  if (layer.count === 0) return "agrees";
  if (layer.own_count == null) return "unknown";
  return layer.own_count > 0 ? "own" : "inherited";
}

const isDifferent = (layer) => !["agrees", "unmatched"].includes(stateOf(layer));
const layerName = (layer) => `${layer.tensor} (${layer.op}, node ${layer.node})`;
const shortName = (layer) => layerName({ ...layer, tensor: shortened(layer.tensor) });
// The joiner keeps the dots on the name's line.
const shortened = (name) => (name.length > LONGEST_SHORT_NAME ? `…\u2060${name.slice(1 - LONGEST_SHORT_NAME)}` : name);
const loses = (ratio) => ratio != null && ratio < NO_LOSS_DB;
const decibels = (ratio) => `${ratio.toFixed(1)} dB`;
const lossText = (ratio) => (ratio == null ? "not known" : loses(ratio) ? `signal to noise ${decibels(ratio)}` : "none");
const howMany = (layer) => `${grouped(layer.count)} of ${counted(layer.size, "element")} ${verb(layer.count, "differ")}`;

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

// The nearest layer that differs and is not known to have inherited that.
function faultBeside(step) {
  const isFault = (layer) => ["own", "unknown"].includes(stateOf(layer));
  const { layers, chosen } = shownDiff;
  if (step > 0) return layers.findIndex((layer, place) => place > chosen && isFault(layer));
  return layers.findLastIndex((layer, place) => place < chosen && isFault(layer));
}

// The strip is one stop for Tab, however long it is. The arrow keys move within it.
function markInStrip(former, place) {
  const cells = byId("strip").children;
  Object.assign(cells[former], { tabIndex: -1, ariaPressed: "false" });
  Object.assign(cells[place], { tabIndex: 0, ariaPressed: "true" });
  // A button that is truly disabled would lose the focus.
  byId("earlier").ariaDisabled = faultBeside(-1) < 0;
  byId("later").ariaDisabled = faultBeside(1) < 0;
  reveal(cells[place], byId("strip"));
}

byId("strip").addEventListener("click", ({ target }) => {
  if (target.matches("button")) showLayer([...byId("strip").children].indexOf(target));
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
for (const [id, step] of [["earlier", -1], ["later", 1]]) {
  byId(id).addEventListener("click", () => faultBeside(step) >= 0 && chooseLayer(faultBeside(step)));
}
