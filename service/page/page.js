"use strict";

const DTYPES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 float64".split(" ");
const BARE = "bare"; // The values are sent with no dtype, so that a scalar takes the one beside it.
const MOST_CELLS = 400;
const TYPING_PAUSE_MS = 200;
const ROWS_OR_COLUMNS = {
  name: "where",
  operands: ["condition", "x", "y"],
  example: {
    inputs: [
      { dtype: "bool", data: [true, false] },
      { dtype: "float32", data: [[1, 2], [3, 4]] },
      { dtype: "float32", data: [[0, 0], [0, 0]] },
    ],
    attrs: {},
  },
};

const byId = (id) => document.getElementById(id);
let comparable = new Map();
let latest = 0;
let timer;

// Text only ever reaches the document as a text node.
function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

// The question

function addTensor(name, given) {
  const row = byId("tensor").content.firstElementChild.cloneNode(true);
  row.querySelector(".name").value = name;
  row.querySelector(".dtype").append(...[...DTYPES, BARE].map((dtype) => new Option(dtype)));
  row.querySelector(".dtype").value = given.dtype ?? BARE;
  row.querySelector(".values").value = JSON.stringify(given.data ?? given).replaceAll(",", ", ");
  row.querySelector(".remove").addEventListener("click", () => {
    row.remove();
    compare();
  });
  byId("tensors").append(row);
}

function showExample({ operands, example }) {
  byId("tensors").replaceChildren();
  example.inputs.forEach((given, place) => addTensor(operands[place], given));
  byId("attrs").value = Object.keys(example.attrs).length ? JSON.stringify(example.attrs) : "";
  byId("expr").value = "";
}

// The text itself is sent, since JavaScript's numbers would round a 64-bit integer and lose the sign of -0.
function checkedJson(text, what) {
  try {
    JSON.parse(text.replace(/\b(NaN|Infinity)\b/g, "0"));
  } catch {
    throw new Error(`${what} is not JSON. Write, for example, [[1, 2.5], [NaN, -Infinity]] or [true, false].`);
  }
  return text.trim().replace(/\s*\n\s*/g, " ");
}

function requestBody() {
  const expr = byId("expr").value.trim();
  const inputs = [...byId("tensors").children].map((row) => {
    const [name, dtype, text] = [".name", ".dtype", ".values"].map((part) => row.querySelector(part).value);
    const values = checkedJson(text, name || "A tensor");
    const tensor = dtype === BARE ? values : `{"dtype": "${dtype}", "data": ${values}}`;
    return expr ? `${JSON.stringify(name.trim())}: ${tensor}` : tensor;
  });
  if (expr) return `{"expr": ${JSON.stringify(expr)}, "inputs": {${inputs.join(", ")}}}`;
  const attrs = byId("attrs").value.trim();
  const more = attrs ? `, "attrs": ${checkedJson(attrs, "Attrs")}` : "";
  return `{"op": ${JSON.stringify(byId("op").value)}, "inputs": [${inputs.join(", ")}]${more}}`;
}

const shellQuoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
const route = () => new URL("v1/compare", location.href).href;

function curlCommand(body) {
  const key = byId("key").value ? ' -H "Authorization: Bearer $TENSOROPS_API_KEY"' : "";
  return `curl -g ${shellQuoted(route())}${key} -d ${shellQuoted(body)}`;
}

async function ask(body) {
  const key = byId("key").value.trim();
  const headers = { "content-type": "application/json", ...(key && { authorization: `Bearer ${key}` }) };
  const response = await fetch(route(), { method: body ? "POST" : "GET", headers, body });
  const exactly = (_, value, { source } = {}) =>
    /^-?\d+$/.test(source) && !Number.isSafeInteger(value) ? BigInt(source) : value;
  const reply = JSON.parse(await response.text(), body ? exactly : undefined);
  if (response.status === 401) throw new Error("This service needs a valid API key. Enter one above.");
  if (!response.ok) throw new Error(`${reply.code}: ${reply.detail}`);
  return reply;
}

// The answer

const cellsOf = (tensor) => [tensor.data].flat(Infinity);

function cellText(value, dtype) {
  if (Object.is(value, -0)) return "-0";
  if (typeof value !== "number" || !dtype.includes("float") || dtype === "float64") return String(value);
  for (let digits = 1; ; digits++) {
    const short = Number(value.toPrecision(digits));
    if (Math.fround(short) === value || digits === 9) return String(short);
  }
}

function cellColour(value, largest) {
  const number = Number(value);
  if (!Number.isFinite(number)) return "hsl(285 55% 82%)";
  const strength = Math.abs(number) / (largest || 1);
  return `hsl(${number < 0 ? 30 : 208} ${number ? 80 : 10}% ${93 - 26 * strength}%)`;
}

function grid(tensor, expected, largest) {
  const cells = cellsOf(tensor);
  const others = expected && String(expected.shape) === String(tensor.shape) ? cellsOf(expected) : cells;
  const width = tensor.shape.at(-1) ?? 1;
  const table = element("table", "");
  let row;
  cells.slice(0, MOST_CELLS).forEach((value, place) => {
    if (place % width === 0) row = table.insertRow();
    const differs = !Object.is(value, others[place]);
    const cell = element("td", differs ? "marked" : "", cellText(value, tensor.dtype));
    if (differs) cell.title = `The baseline has ${cellText(others[place], expected.dtype)}`;
    cell.style.background = cellColour(value, largest);
    row.append(cell);
  });
  const cut = cells.length > MOST_CELLS ? `, the first ${MOST_CELLS} elements` : "";
  return [element("div", "grid", table), element("p", "", `${tensor.dtype} [${tensor.shape.join(", ")}]${cut}`)];
}

function statusOf(name, result, difference, baseline) {
  if (result.error) return `refuses: ${result.error.code}`;
  if (!difference) return name === baseline ? "the baseline" : "same as the baseline";
  if (difference.kind !== "values") return `another ${difference.kind}`;
  return `${difference.count} differ${difference.count === 1 ? "s" : ""}, from [${difference.first_index.join(", ")}]`;
}

function card(name, result, reply, largest) {
  const difference = reply.differences.find((each) => each.op === name);
  const made = element("article", result.error ? "refused" : difference ? "differs" : "", element("h2", "", name));
  made.append(element("p", "status", statusOf(name, result, difference, reply.baseline)));
  result.outputs?.forEach((tensor, place) => {
    made.append(...grid(tensor, reply.results[reply.baseline].outputs[place], largest));
  });
  if (result.ops) made.append(element("p", "", result.ops.join(", ")));
  if (difference) made.append(element("p", "rule", difference.rule));
  for (const { op, note, certain } of reply.departures) {
    if (certain && (op === name || op.startsWith(`${name}.`))) made.append(element("p", "departure", note));
  }
  return made;
}

function summarise(text, mood) {
  byId("summary").textContent = text;
  byId("summary").className = mood;
}

function showReply(reply) {
  const results = Object.entries(reply.results);
  const cells = results.flatMap(([, result]) => result.outputs ?? []).flatMap((out) => cellsOf(out).slice(0, MOST_CELLS));
  const largest = Math.max(0, ...cells.map((value) => Math.abs(Number(value))).filter(Number.isFinite));
  byId("results").replaceChildren(...results.map(([name, result]) => card(name, result, reply, largest)));
  const refusing = results.filter(([, result]) => result.error).length;
  const differing = reply.differences.length - refusing;
  if (reply.agree) summarise(`All ${results.length} agree, bit for bit.`, "good");
  else if (!reply.baseline) summarise(`All ${results.length} refuse.`, "bad");
  else summarise(`Of ${results.length}: ${differing} with another result than ${reply.baseline}, ${refusing} refusing.`, "bad");
}

async function listOps() {
  comparable = new Map((await ask()).ops.map((entry) => [entry.name, entry]));
  comparable.set(ROWS_OR_COLUMNS.name, ROWS_OR_COLUMNS);
  const chosen = byId("op").value;
  byId("op").replaceChildren(...[...comparable.keys()].sort().map((name) => new Option(name)));
  byId("op").value = chosen;
}

async function compare() {
  const turn = ++latest; // A slow reply must not replace that to a later question.
  byId("attrs-field").hidden = Boolean(byId("expr").value.trim());
  byId("copy").textContent = "Copy";
  byId("curl").textContent = "";
  try {
    const body = requestBody();
    byId("curl").textContent = curlCommand(body);
    if (!comparable.size) await listOps();
    const reply = await ask(body);
    if (turn === latest) showReply(reply);
  } catch (error) {
    if (turn !== latest) return;
    byId("results").replaceChildren();
    summarise(error.message, "bad");
  }
}

async function copyCommand() {
  getSelection().selectAllChildren(byId("curl"));
  try {
    await navigator.clipboard.writeText(byId("curl").textContent);
    byId("copy").textContent = "Copied";
  } catch {
    byId("copy").textContent = "Selected"; // Over plain HTTP, only a loopback page may use the clipboard.
  }
}

document.addEventListener("input", (event) => {
  if (event.target === byId("op")) showExample(comparable.get(byId("op").value));
  clearTimeout(timer);
  timer = setTimeout(compare, TYPING_PAUSE_MS);
});
byId("add").addEventListener("click", () => {
  addTensor(`t${byId("tensors").children.length}`, { dtype: "float32", data: [1, 2] });
  compare();
});
byId("copy").addEventListener("click", copyCommand);
showExample(ROWS_OR_COLUMNS);
compare();
