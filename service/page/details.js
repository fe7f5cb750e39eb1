// Draws the chosen layer: its figures, its two distributions, and where its elements differ.

// A bar for each run of elements, as tall as the share of them that differs.
function spreadMap({ spread, shape }) {
  const size = sizeOf(shape); // Of one sample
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

// A quantised tensor's elements may come as the real values that they stand for.
const elementText = (value, dtype) => numberText(value, isFloat(dtype) ? dtype : "float32");

function placesTable({ places, count, dtype }, sides) {
  const row = (tag, texts) => element("tr", "", ...texts.map((text) => element(tag, "", text)));
  const caption = places.length < count ? `The first ${places.length} of ${grouped(count)} that differ` : "Every element that differs";
  const rows = places.map(({ index, value, other }) => row("td", [bracketed(index), elementText(value, dtype), elementText(other, dtype)]));
  return element("table", "places", element("caption", "", caption),
    element("thead", "", row("th", ["Index", ...sides])), element("tbody", "", ...rows));
}

const rangeText = ([low, high]) => `${roughly(low)} to ${roughly(high)}`;

// The axis also spans the quantised range, so that one which is far too wide looks it.
function distributions({ histogram: { low, high, counts, other }, range }, sides) {
  const [from, to] = [Math.min(low, ...(range ?? [])), Math.max(high, ...(range ?? []))];
  const across = (value) => (to > from ? (value - from) / (to - from) : 0.5);
  const edge = (bin) => across(low + ((high - low) * bin) / counts.length);
  const tallest = Math.log1p(Math.max(1, ...counts, ...other));
  const steps = (bins) => `M${edge(0)},1${bins.map((count, bin) => `V${1 - Math.log1p(count) / tallest}H${edge(bin + 1)}`).join("")}V1`;
  const extent = (bins) => rangeText([bins.findIndex(Boolean), bins.findLastIndex(Boolean) + 1].map((bin) => low + ((high - low) * bin) / bins.length));
  const label = `The two distributions. The values span about ${extent(counts)} in ${sides[0]}, and ${extent(other)} in ${sides[1]}.`;
  return element("figure", "",
    svgElement("svg", { class: "histogram", viewBox: "0 0 1 1", preserveAspectRatio: "none", role: "img", "aria-label": label },
      svgElement("path", { class: "bars", d: steps(other) }),
      svgElement("path", { class: "line", d: steps(counts) }),
      ...(range ?? []).map((limit) => svgElement("path", { class: "limits", d: `M${across(limit)},0V1` }))),
    element("div", "ends", element("span", "", roughly(from)), element("span", "", roughly(to))),
    element("figcaption", "", element("span", "key line", sides[0]), " ", element("span", "key bars", sides[1]), " ",
      range ? element("span", "key limits", `Clipping range, ${rangeText(range)}`) : "", " How often each value occurs, on a logarithmic scale."));
}

// In a twin, some loss of its own is no fault in a layer.
function layerDetails(layer, { sides, isOfTwin }) {
  const state = isOfTwin && stateOf(layer) === "own" ? "adds a loss of its own" : STATES[stateOf(layer)].words;
  const own = layer.own_count === 0 ? "no element differs" : layer.own_count && howMany({ ...layer, count: layer.own_count });
  const hasLoss = loses(layer.sqnr_db) || loses(layer.own_sqnr_db);
  const facts = [
    ["Own loss", hasLoss && lossText(layer.own_sqnr_db)],
    ["Accumulated loss", hasLoss && lossText(layer.sqnr_db)],
    ["Without its own loss", layer.gain_db != null && `the outputs would gain ${decibels(layer.gain_db)}`],
    ["Cosine similarity", hasLoss && layer.cosine?.toFixed(6)],
    ["Quantised range", layer.range && `${rangeText(layer.range)}${layer.saturated == null ? "" : `, which clips ${roughly(100 * layer.saturated)}% of the values`}`],
    ["Tensor", `${layer.dtype}, shape ${bracketed(layer.shape)}`],
    ["Compared with", layer.matched != null && `${layer.matched} in ${sides[1]}`],
    ["Result", layer.count > 0 && howMany(layer)],
    ["Largest difference", layer.count > 0 && layer.max_abs != null && elementText(layer.max_abs, layer.dtype)],
    ["Given the other side's inputs", (isDifferent(layer) || layer.own_count > 0) && own],
  ].filter(([, text]) => text);
  return [
    element("div", "title", element("h2", "", `${layerName(layer)} ${state}`), layer.rule ? element("p", "cause", layer.rule) : ""),
    layer.histogram && distributions(layer, sides),
    element("dl", "", ...facts.flatMap(([term, text]) => [element("dt", "", term), element("dd", "", text)])),
    layer.count < layer.size && layer.spread.some(Boolean) && spreadMap(layer),
    layer.places.length && placesTable(layer, sides),
  ].filter(Boolean);
}
