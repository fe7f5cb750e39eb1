// Keeps the view and the question after the address's #, which is never sent to a server. The key is never kept.

const VIEWS = ["dialects", "models"];
const FIRST_QUESTION = { mode: "op", op: ROWS_OR_COLUMNS.name, expr: "", ...exampleOf(ROWS_OR_COLUMNS) };

let view;

function addressOf(name) {
  const { tensors, ...texts } = readQuestion();
  const fields = Object.entries({ view: name, ...texts }).filter(([, text]) => text);
  return `#${new URLSearchParams([...fields, ["tensors", JSON.stringify(tensors)]])}`;
}

function keepInAddress() {
  try {
    history.replaceState(null, "", addressOf(view));
  } catch {
    // Some browsers limit how often the address may change. The next change catches up.
  }
}

// An address that was cut short, or holds no question, gives the first one.
function questionIn(fields) {
  try {
    const tensors = JSON.parse(fields.get("tensors")).map(([name, dtype, values]) => [name, dtype, values].map(String));
    const mode = fields.get("mode") === "expr" ? "expr" : "op";
    return { mode, op: fields.get("op") ?? FIRST_QUESTION.op, expr: fields.get("expr") ?? "", attrs: fields.get("attrs") ?? "", tensors };
  } catch {
    byId("damaged").hidden = !fields.has("tensors");
    return FIRST_QUESTION;
  }
}

function followAddress() {
  const fields = new URLSearchParams(location.hash.slice(1));
  view = VIEWS.includes(fields.get("view")) ? fields.get("view") : VIEWS[0];
  for (const name of VIEWS) {
    byId(name).hidden = name !== view;
    byId(`to-${name}`).ariaCurrent = name === view ? "page" : null;
  }
  byId("damaged").hidden = true;
  setQuestion(questionIn(fields));
  if (view === "dialects") compareDialects();
  else compareIfChanged(); // The key may have been typed in the other view.
}

function goTo(name) {
  if (name === view) return;
  keepInAddress();
  history.pushState(null, "", addressOf(name));
  followAddress();
}

for (const name of VIEWS) byId(`to-${name}`).addEventListener("click", () => goTo(name));
byId("key").addEventListener("input", () => (view === "dialects" ? compareAfterTyping() : retryAfterTyping()));
byId("key").addEventListener("change", () => view === "models" && compareIfChanged());
addEventListener("popstate", followAddress);
followAddress();
