// The files for comparing models, in three slots, whether they were picked or dropped.

const MODEL_TYPES = new Map([["onnx", "application/x-onnx"], ["tflite", "application/x-tflite"], ["tosa", "application/x-tosa"]]);
const INPUT_WORDS = /(?<![a-z])(in|inputs?|samples?)(?![a-z])/i;
const DUMP_WORDS = /(?<![a-z])(out|outputs?|dump|observed)(?![a-z])/i;

const slots = { model: [], other: [], inputs: [] };
let unsorted = []; // Files of tensors that were dropped outside the boxes, until the model says what they are
let fileNotes = []; // What became of the last files, and of those that they displaced

const endingOf = (file) => file.name.split(".").at(-1).toLowerCase();
const isModel = (file) => MODEL_TYPES.has(endingOf(file));
const isTensors = (file) => Object.hasOwn(HEADER_READERS, endingOf(file));
const hasModel = (files) => files.some(isModel);
const isNamed = (port, name) => port.name === name || port.aliases?.includes(name);

// A model's slot holds its file, and then any that hold an ONNX model's external data.
function checkedFor(slot, files) {
  const models = files.filter(isModel);
  if (slot !== "inputs" && models.length > 1) throw new Error("Each box takes one model. Put the second in the other box.");
  if (slot !== "inputs" && models.length) {
    const rest = files.filter((file) => !isModel(file));
    const stray = rest.find((file) => isTensors(file) || endingOf(models[0]) !== "onnx");
    if (stray) throw new Error(`${stray.name} cannot go in one box with ${models[0].name}.`);
    return [...models, ...rest];
  }
  const wrong = files.find((file) => slot === "model" || !isTensors(file));
  const [model, tensors] = ["a model (.onnx, .tflite or .tosa)", "a file of tensors (.npy, .npz or .safetensors)"];
  if (wrong) throw new Error(`${wrong.name} is not ${{ model, other: `${model} or ${tensors}`, inputs: tensors }[slot]}.`);
  return files;
}

// The slots for the models among files that were dropped together, or outside the boxes.
function slotsForModels(files) {
  const models = files.filter(isModel);
  const rest = files.filter((file) => !isModel(file) && !isTensors(file));
  const onnx = models.filter((model) => endingOf(model) === "onnx").sort((one, other) => other.name.length - one.name.length);
  const ownerOf = (file) => onnx.find((model) => file.name.startsWith(model.name.slice(0, -".onnx".length)));
  const dataOf = (model) => rest.filter((file) => ownerOf(file) === model);
  const stray = rest.find((file) => !ownerOf(file));
  if (stray) throw new Error(`${stray.name} is neither a model (.onnx, .tflite or .tosa) nor a file of tensors (.npy, .npz or .safetensors).`);
  if (models.length > 2) throw new Error(`That is ${models.length} models. Drop one or two.`);
  const [first, second = []] = models.map((model) => [model, ...dataOf(model)]);
  if (!first) return {};
  if (second.length) return { model: first, other: second };
  if (!slots.model.length) return { model: first };
  // One model that brings its own tensors to a finished pair begins another comparison.
  return slots.other.length && files.some(isTensors) ? { model: first, other: [] } : { other: first };
}

function namesOf(files) {
  const names = files.map((file) => file.name);
  return listed(names.length > 4 ? [...names.slice(0, 4), `${names.length - 4} more`] : names);
}

function fillSlots(filled) {
  for (const [slot, files] of Object.entries(filled)) {
    const gone = slots[slot].filter((old) => !Object.values(filled).flat().some((file) => file.name === old.name));
    if (gone.length) fileNotes.push(`No longer used: ${namesOf(gone)}.`);
    slots[slot] = files;
    const box = document.querySelector(`[data-slot=${slot}]`);
    box.querySelector(".chosen").textContent = namesOf(files);
    box.querySelector(".clear").hidden = !files.length;
  }
}

// Files that do not fit leave the slots as they were.
function takeFiles(files, slot) {
  const isLoose = !slot || files.filter(isModel).length > 1 || (hasModel(files) && files.some(isTensors));
  const filled = isLoose ? slotsForModels(files) : { [slot]: checkedFor(slot, files) };
  const isAgain = (old) => files.some((file) => file.name === old.name);
  unsorted = [...unsorted.filter((old) => !isAgain(old)), ...(isLoose ? files.filter(isTensors) : [])];
  fileNotes = [];
  fillSlots(filled);
}

// A file may hold a batch of any size.
function suits(shape, { shape: declared }) {
  const isFree = (axis) => declared[axis] === null || (axis === 0 && declared.length > 1);
  return !declared || (shape?.length === declared.length && shape.every((size, axis) => isFree(axis) || size === declared[axis]));
}

// Whether a file's names say that it holds inputs or a dump, and whether its shapes would suit either.
async function evidenceOn(file, program) {
  const tensors = await tensorsIn(file);
  const names = (ports) => tensors.map(({ name }) => ports.some((port) => isNamed(port, name)));
  const fits = (ports) => tensors.length > 0 && tensors.every(({ shape }) => ports.some((port) => suits(shape, port)));
  const asInputs = names(program.inputs);
  let role = null;
  if (asInputs.includes(true)) role = asInputs.includes(false) ? "dump" : "inputs";
  else if (names(program.outputs).includes(true) || DUMP_WORDS.test(file.name)) role = "dump";
  else if (INPUT_WORDS.test(file.name)) role = "inputs";
  return { file, role, fitsInput: fits(program.inputs), fitsOutput: fits(program.outputs) };
}

// Names decide where they can. What is left is an input if it has an input's shape, unless the inputs are there already.
function sortTensors(evidence) {
  const isPair = hasModel(slots.other);
  const hasNamedInputs = evidence.some(({ role }) => role === "inputs");
  const needsDump = slots.inputs.length && !slots.other.length;
  const isDump = ({ role, fitsInput, fitsOutput }) =>
    role ? role !== "inputs" : !isPair && (!fitsInput || hasNamedInputs || (fitsOutput && needsDump));
  const [dump, inputs] = [true, false].map((wanted) => evidence.filter((each) => Boolean(isDump(each)) === wanted).map(({ file }) => file));
  unsorted = [];
  if (inputs.length) fileNotes.push(`Taken as input: ${namesOf(inputs)}.`);
  if (dump.length) fileNotes.push(`${isPair ? "Taken as a dump, and so not used beside a second model" : "Taken as the dump"}: ${namesOf(dump)}.`);
  fillSlots({ ...(inputs.length && { inputs }), ...(dump.length && !isPair && { other: dump }) });
}

// Several files are a sample each, unless they are the parts of one: a .npy file for each input, or files named after inputs.
function areSamples(files, ports) {
  if (files.length < 2 || files.filter((file) => ports.some((port) => isNamed(port, stemOf(file.name)))).length > 1) return false;
  return ports.filter((port) => !port.optional).length === 1 || files.every((file) => endingOf(file) !== "npy");
}
