// Draws each dialect's result as a card.

const MOST_CELLS = 400;
const MOST_ROWS = 20;
const MOST_SLICES = 12;
const CARD_EDGES_PX = 24;

const cellsOf = (tensor) => [tensor.data].flat(Infinity).map((value) => (typeof value === "string" ? Number(value) : value));

function cellColour(value, largest) {
  const number = Number(value);
  if (!Number.isFinite(number)) return "hsl(285 55% 82%)";
  const strength = Math.abs(number) / (largest || 1);
  return `hsl(${number < 0 ? 30 : 208} ${number ? 80 : 10}% ${93 - 26 * strength}%)`;
}

// A result's cells beside the baseline's, with the places where they differ.
function beside(tensor, expected, difference) {
  const cells = cellsOf(tensor);
  const others = String(expected.shape) === String(tensor.shape) ? cellsOf(expected) : cells;
  // Only floats have two zeros and NaN. For the rest, == is exact, even between a BigInt and a number.
  const same = isFloat(tensor.dtype) && isFloat(expected.dtype) ? Object.is : (one, other) => one == other;
  const marks = new Set(cells.map((_, place) => place).filter((place) => !same(cells[place], others[place])));
  if (difference?.kind === "values" && difference.output === tensor.name && !marks.size) {
    // Two NaNs whose bits differ look alike in JSON.
    marks.add(difference.first_index.reduce((place, at, axis) => place * tensor.shape[axis] + at, 0));
  }
  return { ...tensor, cells, others, otherDtype: expected.dtype, marks, first: marks.values().next().value };
}

// Up to `most` positions along an axis, with `centre` among them.
function around(centre, most, length) {
  const count = Math.min(most, length);
  const start = centre < count ? 0 : clamp(centre - Math.floor(count / 2), 0, length - count);
  return Array.from({ length: count }, (_, step) => start + step);
}

function gridCell(tensor, place, largest) {
  const cell = element("td", tensor.marks.has(place) ? "marked" : "", numberText(tensor.cells[place], tensor.dtype));
  cell.title = bracketed(indexAt(place, tensor.shape));
  if (tensor.marks.has(place)) {
    cell.title += `: the baseline has ${numberText(tensor.others[place], tensor.otherDtype)}`;
    cell.ariaLabel = `${cell.textContent}, differs at ${cell.title}`;
  }
  cell.style.background = cellColour(tensor.cells[place], largest);
  return cell;
}

// A table for each matrix in the last two axes. Of a large tensor, the part around the place `focus` is drawn.
function grid(tensor, focus, largest) {
  const { shape, cells } = tensor;
  const [leading, height, width] = [shape.slice(0, -2), shape.at(-2) ?? 1, shape.at(-1) ?? 1];
  const title = `${tensor.dtype}, shape ${bracketed(shape)}`;
  if (!cells.length) return [element("p", "", `${title}: no elements`)];
  const [atSlice, atRow, atColumn] = indexAt(focus ?? 0, [sizeOf(leading), height, width]);
  const rows = around(atRow, MOST_ROWS, height);
  const columns = around(atColumn, Math.floor(MOST_CELLS / rows.length), width);
  const slices = around(atSlice, Math.min(MOST_SLICES, Math.floor(MOST_CELLS / rows.length / columns.length)), sizeOf(leading));
  const drawn = slices.length * rows.length * columns.length;
  const span = (some, length) => (some.length === length ? ":" : `${some[0]}:${some.at(-1) + 1}`);
  const spans = [span(rows, height), span(columns, width)].slice(shape.length < 2 ? 1 : 0);
  const parts = slices.flatMap((slice) => {
    const line = (row) => columns.map((column) => gridCell(tensor, (slice * height + row) * width + column, largest));
    const table = element("table", "", ...rows.map((row) => element("tr", "", ...line(row))));
    const label = bracketed([...indexAt(slice, leading), ...spans]);
    return [...(leading.length || drawn < cells.length ? [element("p", "slice", label)] : []), element("div", "grid", table)];
  });
  const cut = `: ${drawn} of ${counted(cells.length, "element")}${focus === undefined ? "" : ", around the first difference"}`;
  return [...parts, element("p", "", title + (drawn < cells.length ? cut : ""))];
}

function statusOf(name, result, difference, baseline) {
  if (result.error) return `Refuses these inputs (${result.error.code})`;
  if (!difference) return name === baseline ? "The baseline for the others" : "Same as the baseline";
  const where = result.outputs.length > 1 ? ` in ${difference.output}` : "";
  if (difference.kind !== "values") return `Gives another ${difference.kind}${where}`;
  const { count, first_index: index } = difference;
  if (!index.length) return `The value differs${where}`;
  return `${counted(count, "element")} ${verb(count, "differ")}${where}, ${count === 1 ? "" : "the first "}at index ${bracketed(index)}`;
}

function resultCard({ name, result, difference }, grids, reply) {
  const made = element("article", result.error ? "refused" : difference ? "differs" : "", element("h2", "", name));
  made.append(element("p", "status", statusOf(name, result, difference, reply.baseline)), ...grids);
  if (result.ops) made.append(element("p", "", `Ran as ${result.ops.join(", ")}`));
  if (difference) made.append(element("p", "rule", difference.rule));
  for (const { op, note, certain } of reply.departures) {
    if (certain && (op === name || op.startsWith(`${name}.`))) made.append(element("p", "departure", `The real runtime: ${note}`));
  }
  return made;
}

function lackingCard([name, ops]) {
  return element("article", "lacking", element("h2", "", name), element("p", "status", `Not compared: it has no form of ${listed(ops)}`));
}

function verdictOf(reply, results) {
  const all = `All ${results.length}${Object.keys(reply.lacking).length ? " that were compared" : ""}`;
  if (reply.agree) return `${all} agree, bit for bit.`;
  if (!reply.baseline) return `${all} refuse these inputs.`;
  const refusing = results.filter(({ result }) => result.error).length;
  const differing = reply.differences.length - refusing;
  const agreeing = results.length - 1 - differing - refusing;
  const clauses = [
    agreeing && `${agreeing} ${verb(agreeing, "give")} the same result`,
    differing && `${differing} ${verb(differing, "give")} a different result`,
    refusing && `${refusing} ${verb(refusing, "refuse")} these inputs`,
  ];
  return `Compared with ${reply.baseline}, ${listed(clauses.filter(Boolean))}.`;
}

function showResults(reply) {
  const results = Object.entries(reply.results).map(([name, result]) => {
    const difference = reply.differences.find((each) => each.op === name);
    const tensors = (result.outputs ?? []).map((out, place) => beside(out, reply.results[reply.baseline].outputs[place], difference));
    return { name, result, difference, tensors };
  });
  const all = results.flatMap(({ tensors }) => tensors);
  const magnitudes = all.flatMap(({ cells }) => cells).map((value) => Math.abs(Number(value))).filter(Number.isFinite);
  const largest = magnitudes.reduce((most, value) => Math.max(most, value), 0);
  // A result that does not differ shows the part where another does.
  const focusOf = (tensor) =>
    tensor.first ?? all.find((each) => each.marks.size && each.name === tensor.name && String(each.shape) === String(tensor.shape))?.first;
  const box = byId("results");
  const gridsOf = ({ tensors }) => tensors.flatMap((tensor) =>
    [...(tensors.length > 1 ? [element("h3", "", tensor.name)] : []), ...grid(tensor, focusOf(tensor), largest)]);
  box.replaceChildren(...results.map((each) => resultCard(each, gridsOf(each), reply)), ...Object.entries(reply.lacking).map(lackingCard));
  const widest = Math.max(0, ...[...box.querySelectorAll("table")].map((table) => table.offsetWidth));
  box.style.setProperty("--widest", `${widest + CARD_EDGES_PX}px`);
  for (const each of box.querySelectorAll(".grid:has(.marked)")) reveal(each.querySelector(".marked"), each);
  const lacking = Object.keys(reply.lacking);
  const left = lacking.length ? ` Left out for lack of an op: ${listed(lacking)}.` : "";
  say("summary", verdictOf(reply, results) + left, reply.agree ? "good" : "bad");
}
