// The view that compares models: stores them for the length of one diff, and deletes them again.

const TOLERANCES = ["ulps", "atol", "rtol", "min_sqnr_db"];

let latestDiff = 0;
let comparedWith; // The key and the tolerance, as they were typed for the latest diff
let hasFailed = false;
let retryTimer;
const storedNames = new Set(); // Programs that this page may have stored, and has not deleted

function temporaryName() {
  const bytes = [...crypto.getRandomValues(new Uint8Array(12))];
  return `page-${bytes.map((byte) => byte.toString(16).padStart(2, "0")).join("")}`;
}

// `stored` gets the name first, since the service may keep a model whose reply is lost.
async function storeModel([model, ...data], stored) {
  const name = temporaryName();
  let request = { body: model, type: MODEL_TYPES.get(endingOf(model)) };
  if (data.length) {
    request = { body: new FormData() };
    request.body.append("model", model);
    for (const file of data) request.body.append(file.name, file);
  }
  stored.set(name, model.name);
  storedNames.add(name);
  try {
    return await call("PUT", `v1/programs/${name}?activate=false`, request);
  } catch (error) {
    if (!error.mayPass) storedNames.delete(name);
    if (error.status !== 401) error.message = `${model.name} was not stored. ${error.message}`;
    throw error;
  }
}

// A model is stored without being activated, which would warm it up.
function versionOf({ name, version }) {
  return `${name}@${version}`;
}

// Gives the names that could not be deleted.
async function deleteModels(names) {
  await Promise.all(names.filter((name) => storedNames.has(name)).map(async (name) => {
    try {
      await call("DELETE", `v1/programs/${name}`, { keepalive: true });
    } catch (error) {
      if (error.status !== 404) return;
    }
    storedNames.delete(name);
  }));
  return names.filter((name) => storedNames.has(name));
}

function readTolerance() {
  const given = TOLERANCES.map((name) => [name, byId(name).value.trim()]).filter(([, text]) => text);
  for (const [name, text] of given) {
    if (name === "ulps" && !(/^\d+$/.test(text) && Number.isSafeInteger(Number(text)))) throw new Error("The tolerance ulps must be a whole number, such as 2.");
    if (name === "min_sqnr_db" && !Number.isFinite(Number(text))) throw new Error("The tolerance min_sqnr_db must be a number of decibels, such as 30.");
    if (name !== "min_sqnr_db" && !(Number.isFinite(Number(text)) && Number(text) >= 0)) throw new Error(`The tolerance ${name} must be a number of 0 or more, such as 1e-5.`);
  }
  return given.length ? Object.fromEntries(given.map(([name, text]) => [name, Number(text)])) : undefined;
}

// A browser will not read a file that has changed since it was chosen, and fetch would blame the network.
async function checkReadable(file) {
  try {
    await file.slice(0, 1).arrayBuffer();
  } catch {
    throw new Error(`${file.name} has changed or cannot be read. Choose it again.`);
  }
}

async function askForDiff(program, { other, inputs }, tolerance, stored, notes) {
  const spec = { tolerance };
  const body = new FormData();
  if (hasModel(other)) spec.against = versionOf(await storeModel(other, stored));
  else for (const file of other) body.append("observed", file);
  // A lone file may hold a batch, which the service takes row by row only as a sample.
  const part = areSamples(inputs, program.inputs) || (spec.against && inputs.length === 1) ? "sample" : "input";
  for (const file of inputs) body.append(part, file);
  if (part === "sample" && !spec.against) throw new Error(`A dump comes from one sample, but the inputs hold ${inputs.length}. Keep the one that it came from.`);
  const ask = (more) => {
    body.set("spec", JSON.stringify({ ...spec, ...more }));
    return call("POST", `v1/programs/${versionOf(program)}/diff`, { body });
  };
  if (inputs.length || program.inputs.every((port) => port.optional)) return ask();
  if (!spec.against) {
    try {
      const answer = await ask();
      notes.push("The inputs are those in the dump.");
      return answer;
    } catch (error) {
      if (error.code !== "arity_mismatch") throw error; // That code says that the dump lacks an input.
    }
  }
  const made = seededInputs(program.inputs);
  notes.push(made.note);
  if (!spec.against) notes.push("Unless the dump came from those, its differences mean nothing: add the inputs that it came from.");
  const reply = await ask({ inputs: made.inputs });
  if (spec.against && isTwin(reply)) notes.push("A model is quantised for its real inputs, so add some before you trust these losses.");
  return reply;
}

function clearDiff(text, mood) {
  byId("diff").hidden = true;
  byId("outcome").ariaBusy = "false";
  byId("notes").textContent = "";
  say("verdict", text, mood);
  return ++latestDiff;
}

// Asks for what is missing, if anything is.
function askForFiles() {
  const { model, other } = slots;
  byId("run").disabled = !model.length || !(other.length || unsorted.length);
  if (!model.length) say("verdict", "Add a model, and a second model or a dump of its tensors.");
  else if (byId("run").disabled) say("verdict", `Add a second model, or a dump, to compare ${model[0].name} with.`);
  return byId("run").disabled;
}

// The model is stored first, since its inputs and outputs say what the unsorted files are.
async function sortAndCompare(isLatest, stored, notes) {
  const tolerance = readTolerance();
  await Promise.all(Object.values(slots).flat().map(checkReadable));
  if (!isLatest()) return;
  const program = await storeModel(slots.model, stored);
  const evidence = await Promise.all(unsorted.map((file) => evidenceOn(file, program)));
  if (!isLatest()) return;
  sortTensors(evidence);
  if (askForFiles()) return;
  const { model, other } = slots;
  const sides = [model[0].name, hasModel(other) || other.length === 1 ? other[0].name : "the dump"];
  if (sides[0] === sides[1]) sides[1] = `the second ${sides[1]}`;
  say("verdict", `Comparing ${sides[0]} with ${sides[1]}…`);
  const reply = await askForDiff(program, { ...slots }, tolerance, stored, notes);
  if (reply.samples > 1) notes.push(`The figures are over ${counted(reply.samples, "sample")}.`);
  if (isLatest()) showDiff(reply, sides, Boolean(tolerance));
}

const typedSettings = () => JSON.stringify(["key", ...TOLERANCES].map((id) => byId(id).value));

async function compareModels() {
  const turn = clearDiff("Reading the files…");
  const [isLatest, stored, notes] = [() => turn === latestDiff, new Map(), []];
  let refusal;
  comparedWith = typedSettings();
  byId("outcome").ariaBusy = "true";
  try {
    if (!askForFiles()) await sortAndCompare(isLatest, stored, notes);
  } catch (error) {
    refusal = [...stored].reduce((text, [name, file]) => text.replaceAll(new RegExp(`${name}(@1)?`, "g"), () => file), error.message);
    if (isLatest()) say("verdict", refusal, "bad");
  }
  const left = await deleteModels([...stored.keys()]);
  if (!isLatest()) return;
  if (left.length) notes.push(`The service may still hold ${listed(left)}, which this page stored and could not delete.`);
  if (unsorted.length) notes.push(`Kept until a model shows what they are: ${namesOf(unsorted)}.`);
  hasFailed = Boolean(refusal);
  byId("notes").textContent = [...fileNotes, ...notes].join(" ");
  byId("outcome").ariaBusy = "false";
}

function compareIfChanged() {
  if (typedSettings() !== comparedWith) compareModels();
}

// A diff may take long, so typing starts one only to replace a refusal.
function retryAfterTyping() {
  clearTimeout(retryTimer);
  if (hasFailed) retryTimer = setTimeout(compareIfChanged, TYPING_PAUSE_MS);
}

function receiveFiles(files, slot) {
  try {
    takeFiles(files, slot);
    compareModels();
  } catch (error) {
    clearDiff(error.message, "bad");
  }
  const { top, bottom } = byId("verdict").getBoundingClientRect();
  if (top < 0 || bottom > innerHeight) byId("verdict").scrollIntoView({ block: "nearest" });
}

const slotAt = (target) => target.closest?.("[data-slot]")?.dataset.slot;
const hasFiles = (event) => event.dataTransfer.types.includes("Files");

byId("files").addEventListener("change", ({ target }) => {
  if (target.type !== "file") return compareIfChanged();
  const files = [...target.files];
  target.value = ""; // So that choosing the same file again counts as a change
  if (files.length) receiveFiles(files, slotAt(target));
});
byId("files").addEventListener("click", ({ target }) => {
  if (!target.matches(".clear")) return;
  target.parentElement.querySelector("input").focus();
  receiveFiles([], slotAt(target));
});
byId("tolerance").addEventListener("input", retryAfterTyping);
byId("run").addEventListener("click", compareModels);
document.addEventListener("dragover", (event) => {
  if (hasFiles(event)) event.preventDefault();
});
document.addEventListener("drop", (event) => {
  if (!hasFiles(event)) return;
  event.preventDefault();
  goTo("models");
  receiveFiles([...event.dataTransfer.files], slotAt(event.target));
});
addEventListener("pagehide", () => deleteModels([...storedNames]));
