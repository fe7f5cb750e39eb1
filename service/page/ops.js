// What the service says of the ops that can be compared. Each answer is asked for once.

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

const comparable = new Map();
const described = new Map();

async function listOps() {
  if (comparable.size) return;
  for (const entry of (await call("GET", "v1/compare")).ops) {
    comparable.set(entry.name, entry.name === ROWS_OR_COLUMNS.name ? { ...entry, ...ROWS_OR_COLUMNS } : entry);
  }
  const chosen = byId("op").value;
  byId("op").replaceChildren(...[...new Set([...comparable.keys(), chosen])].sort().map((name) => new Option(name)));
  byId("op").value = chosen;
}

// An op's entry, with the place of each name that a dialect has for its tensors, and every dialect's attrs.
async function describeOp(name) {
  if (described.has(name)) return described.get(name);
  const entry = comparable.get(name);
  if (!entry) throw new Error(`There is no op named ${name} to compare. Choose one from the list.`);
  const forms = await Promise.all(entry.ops.map((form) => call("GET", `v1/ops/${form}`)));
  const [places, attrs] = [new Map(), new Map()];
  for (const form of forms) {
    const asAttrs = [];
    form.operands.forEach((operand, place) => {
      if (place >= entry.operands.length) {
        if (operand.decides_shape || operand.name in entry.example.attrs) asAttrs.push({ ...operand, type: "number or list" });
      } else if (!places.has(operand.name)) places.set(operand.name, place);
    });
    for (const { name: attr, type } of [...asAttrs, ...form.attrs]) {
      if (!attrs.has(attr)) attrs.set(attr, { type, owners: [] });
      attrs.get(attr).owners.push(form.name);
    }
  }
  described.set(name, { ...entry, places, attrs, isVariadic: forms[0].operands.some((operand) => operand.variadic) });
  return described.get(name);
}
