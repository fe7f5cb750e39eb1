// The view that compares models: stores them for the length of one diff, and deletes them again.

let latestDiff = 0;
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
  const given = ["ulps", "atol", "rtol"].map((name) => [name, byId(name).value.trim()]).filter(([, text]) => text);
  for (const [name, text] of given) {
    if (name === "ulps" && !(/^\d+$/.test(text) && Number.isSafeInteger(Number(text)))) throw new Error("The tolerance ulps must be a whole number, such as 2.");
    if (!(Number.isFinite(Number(text)) && Number(text) >= 0)) throw new Error(`The tolerance ${name} must be a number of 0 or more, such as 1e-5.`);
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

async function askForDiff({ model, other, inputs }, stored, notes) {
  const spec = { tolerance: readTolerance() };
  await Promise.all([...model, ...other, ...inputs].map(checkReadable));
  const body = new FormData();
  const program = await storeModel(model, stored);
  if (isModel(other[0])) spec.against = versionOf(await storeModel(other, stored));
  else for (const file of other) body.append("observed", file);
  for (const file of inputs) body.append("input", file);
  const ask = async (more) => {
    body.set("spec", JSON.stringify({ ...spec, ...more }));
    return [await call("POST", `v1/programs/${versionOf(program)}/diff`, { body }), Boolean(spec.tolerance)];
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
  return ask({ inputs: made.inputs });
}

function clearDiff(text, mood) {
  byId("diff").hidden = true;
  byId("outcome").ariaBusy = "false";
  byId("notes").textContent = "";
  say("verdict", text, mood);
  return ++latestDiff;
}

async function compareModels() {
  const { model, other } = slots;
  byId("run").disabled = !model.length || !other.length;
  if (!model.length) return clearDiff("Add a model, and a second model or a dump of its tensors.");
  if (!other.length) return clearDiff(`Add a second model, or a dump, to compare ${model[0].name} with.`);
  const sides = [model[0].name, isModel(other[0]) || other.length === 1 ? other[0].name : "the dump"];
  if (sides[0] === sides[1]) sides[1] = `the second ${sides[1]}`;
  const turn = clearDiff(`Comparing ${sides[0]} with ${sides[1]}…`);
  const [stored, notes] = [new Map(), []];
  byId("outcome").ariaBusy = "true";
  try {
    const [reply, tolerant] = await askForDiff({ ...slots }, stored, notes);
    if (turn === latestDiff) showDiff(reply, sides, tolerant);
  } catch (error) {
    const message = [...stored].reduce((text, [name, file]) => text.replaceAll(new RegExp(`${name}(@1)?`, "g"), () => file), error.message);
    if (turn === latestDiff) say("verdict", message, "bad");
  }
  const left = await deleteModels([...stored.keys()]);
  if (turn !== latestDiff) return;
  if (left.length) notes.push(`The service may still hold ${listed(left)}, which this page stored and could not delete.`);
  byId("notes").textContent = notes.join(" ");
  byId("outcome").ariaBusy = "false";
}

function receiveFiles(files, slot) {
  try {
    takeFiles(files, slot);
  } catch (error) {
    return clearDiff(error.message, "bad");
  }
  compareModels();
}

const slotAt = (target) => target.closest?.("[data-slot]")?.dataset.slot;
const hasFiles = (event) => event.dataTransfer.types.includes("Files");

byId("files").addEventListener("change", ({ target }) => {
  if (target.type !== "file") return compareModels();
  const files = [...target.files];
  target.value = ""; // So that choosing the same file again counts as a change
  if (files.length) receiveFiles(files, slotAt(target));
});
byId("files").addEventListener("click", ({ target }) => {
  if (!target.matches(".clear")) return;
  target.parentElement.querySelector("input").focus();
  receiveFiles([], slotAt(target));
});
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
