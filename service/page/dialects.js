// The view that compares dialects: asks the service whenever the question changes.

let latestQuestion = 0; // A slow reply must not replace that to a later question.
let typingTimer;
let fittedOp; // The op for which the tensors were last named

const shellQuoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

function showCommand(body) {
  const key = apiKey() ? ' -H "Authorization: Bearer ${TENSOROPS_API_KEY:?set it to your API key}"' : "";
  byId("variable").hidden = !key || !body;
  byId("curl").textContent = body ? `curl -g ${shellQuoted(routeUrl("v1/compare"))}${key} -d ${shellQuoted(body)}` : "";
  byId("copy").textContent = "Copy";
  byId("copy").disabled = !body;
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

// From here on, what is shown belongs to an earlier question.
function beginQuestion() {
  clearTimeout(typingTimer);
  labelTensors();
  byId("answer").ariaBusy = "true";
  byId("copy").disabled = byId("retry").hidden = true;
  return ++latestQuestion;
}

async function compareDialects() {
  const turn = beginQuestion();
  let body;
  try {
    keepInAddress();
    await listOps();
    const op = readQuestion().mode === "op" ? await describeOp(byId("op").value) : null;
    if (turn !== latestQuestion) return;
    if (op && op.name !== fittedOp) {
      writeQuestion(refitted(readQuestion(), op, comparable.get(fittedOp)));
      fittedOp = op.name;
      keepInAddress();
    }
    showWhatItTakes(op, readQuestion());
    body = requestBody(readQuestion(), op);
    showCommand(body);
    const reply = await call("POST", "v1/compare", { body, type: "application/json" });
    if (turn === latestQuestion) showResults(reply);
  } catch (error) {
    if (turn !== latestQuestion) return;
    showCommand(body);
    byId("results").replaceChildren();
    byId("retry").hidden = !error.mayPass;
    say("summary", error.message, "bad");
  } finally {
    if (turn === latestQuestion) byId("answer").ariaBusy = "false";
  }
}

function compareAfterTyping() {
  beginQuestion();
  typingTimer = setTimeout(compareDialects, TYPING_PAUSE_MS);
}

function setQuestion(question) {
  writeQuestion(question);
  fittedOp = question.op;
}

byId("question").addEventListener("input", ({ target }) => {
  if (target === byId("op")) byId("use-op").checked = true;
  if (target === byId("expr")) byId(target.value.trim() ? "use-expr" : "use-op").checked = true;
  compareAfterTyping();
});
byId("question").addEventListener("change", () => keepInAddress()); // A link may be followed before the pause ends.
byId("tensors").addEventListener("click", ({ target }) => {
  if (!target.matches(".remove")) return;
  target.closest("fieldset").remove();
  byId("add").focus();
  compareDialects();
});
byId("add").addEventListener("click", () => {
  const names = readQuestion().tensors.map(([name]) => name.trim());
  let number = names.length;
  while (names.includes(`t${number}`)) number++;
  addTensor([`t${number}`, "float32", "[1, 2]"]).querySelector(".name").focus();
  compareDialects();
});
byId("example").addEventListener("click", () => {
  const entry = comparable.get(byId("op").value);
  if (entry) setQuestion({ ...readQuestion(), ...exampleOf(entry) });
  compareDialects();
});
byId("retry").addEventListener("click", () => {
  byId("summary").focus(); // The button is about to be hidden.
  compareDialects();
});
byId("copy").addEventListener("click", copyCommand);
