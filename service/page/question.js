// The form for comparing dialects. A question is its contents: {mode, op, expr, attrs, tensors}, all as typed.

const DTYPES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 float64".split(" ");
const BARE = "bare"; // The values are sent with no dtype, so that a scalar takes the one beside it.

const tensorRows = () => [...byId("tensors").children];
const rowText = (row) => [".name", ".dtype", ".values"].map((part) => row.querySelector(part).value);

function addTensor([name, dtype, values]) {
  const row = byId("tensor").content.firstElementChild.cloneNode(true);
  row.querySelector(".name").value = name;
  row.querySelector(".dtype").append(...DTYPES.map((each) => new Option(each)), new Option("no dtype", BARE));
  row.querySelector(".dtype").value = DTYPES.includes(dtype) ? dtype : BARE;
  row.querySelector(".values").value = values;
  byId("tensors").append(row);
  labelTensors();
  return row;
}

function labelTensors() {
  tensorRows().forEach((row, place) => {
    const name = rowText(row)[0].trim() || `tensor ${place + 1}`;
    row.querySelector(".name").ariaLabel = `Name of tensor ${place + 1}`;
    row.querySelector(".dtype").ariaLabel = `Dtype of ${name}`;
    row.querySelector(".values").ariaLabel = `Values of ${name}, as JSON`;
    row.querySelector(".remove").ariaLabel = `Remove ${name}`;
  });
}

function readQuestion() {
  const [op, expr, attrs] = ["op", "expr", "attrs"].map((id) => byId(id).value);
  return { mode: byId("use-expr").checked ? "expr" : "op", op, expr, attrs, tensors: tensorRows().map(rowText) };
}

function writeQuestion({ mode, op, expr, attrs, tensors }) {
  if (![...byId("op").options].some((option) => option.value === op)) byId("op").append(new Option(op));
  byId(`use-${mode}`).checked = true;
  [byId("op").value, byId("expr").value, byId("attrs").value] = [op, expr, attrs];
  byId("tensors").replaceChildren();
  tensors.forEach(addTensor);
}

function exampleOf({ operands, example }) {
  const spaced = (value) => JSON.stringify(value).replace(/[,:]/g, "$& ");
  return {
    tensors: example.inputs.map((given, place) => [operands[place], given.dtype ?? BARE, spaced(given.data ?? given)]),
    attrs: Object.keys(example.attrs).length ? spaced(example.attrs) : "",
  };
}

// The question, for another op. What is still the former op's example gives way to this one's, and what was typed stays.
function refitted(question, op, former) {
  const [example, old] = [exampleOf(op), former && exampleOf(former)];
  const attrs = question.attrs === old?.attrs ? example.attrs : question.attrs;
  const isExample = !question.expr.trim() && JSON.stringify(question.tensors) === JSON.stringify(old?.tensors);
  if (isExample) return { ...question, ...example, attrs };
  const tensors = question.tensors.map((row) => [...row]);
  const spare = tensors.filter(([name]) => !op.places.has(name.trim()));
  example.tensors.forEach((row, place) => {
    if (op.isVariadic ? tensors.length : tensors.some(([name]) => op.places.get(name.trim()) === place)) return;
    if (spare.length) spare.shift()[0] = row[0];
    else tensors.push(row);
  });
  return { ...question, tensors, attrs };
}

// The text itself is sent, since JavaScript's numbers would round a 64-bit integer and lose the sign of -0.
function checkedJson(text, what, sample) {
  try {
    JSON.parse(text.replace(/\b(NaN|Infinity)\b/g, "0"));
  } catch {
    throw new Error(`${what} is not JSON. Write, for example, ${sample}.`);
  }
  return text.trim().replace(/\s*\n\s*/g, " ");
}

// `op` is null for an expression, which may use any name.
const takes = (op, name) => !op || op.isVariadic || op.places.has(name.trim());

function requestBody(question, op) {
  const names = question.tensors.map(([name]) => name.trim());
  names.forEach((name, place) => {
    if (!name) throw new Error(`Tensor ${place + 1} has no name. Give it one.`);
    if (names.indexOf(name) < place) throw new Error(`Two tensors are named ${name}. Rename or remove one.`);
  });
  const entries = question.tensors.filter(([name]) => takes(op, name)).map(([name, dtype, text]) => {
    const values = checkedJson(text, name, "[[1, 2.5], [NaN, -Infinity]] or [true, false]");
    const tensor = dtype === BARE ? values : `{"dtype": "${dtype}", "data": ${values}}`;
    return op?.isVariadic ? tensor : `${JSON.stringify(name.trim())}: ${tensor}`;
  });
  const inputs = op?.isVariadic ? `[${entries.join(", ")}]` : `{${entries.join(", ")}}`;
  if (!op && !question.expr.trim()) throw new Error("Write an expression, or choose an op.");
  if (!op) return `{"expr": ${JSON.stringify(question.expr.trim())}, "inputs": ${inputs}}`;
  const more = question.attrs.trim() ? `, "attrs": ${checkedJson(question.attrs, "The text for attrs", '{"axis": 0}')}` : "";
  return `{"op": ${JSON.stringify(op.name)}, "inputs": ${inputs}${more}}`;
}

function showWhatItTakes(op, question) {
  byId("attrs-field").hidden = byId("example").hidden = byId("takes").hidden = !op;
  if (!op) return;
  const unused = question.tensors.map(([name]) => name.trim()).filter((name) => name && !takes(op, name));
  const wanted = op.isVariadic ? "any number of tensors, in this order" : listed(op.operands) || "no tensors";
  byId("takes").textContent = `${op.name} takes ${wanted}.${unused.length ? ` Left out: ${listed(unused)}.` : ""}`;
  const items = [...op.attrs].map(([name, { type, owners }]) =>
    element("li", "", element("code", "", name), `: ${type}, in ${listed(owners)}`));
  byId("attr-list").replaceChildren(...(items.length ? items : [element("li", "", `${op.name} has no attrs.`)]));
}
