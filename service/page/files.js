// The files for comparing models, in three slots, whether they were picked or dropped.

const MODEL_TYPES = new Map([["onnx", "application/x-onnx"], ["tflite", "application/x-tflite"], ["tosa", "application/x-tosa"]]);
const TENSOR_ENDINGS = ["npy", "npz", "safetensors"];

const slots = { model: [], other: [], inputs: [] };

const endingOf = (file) => file.name.split(".").at(-1).toLowerCase();
const isModel = (file) => MODEL_TYPES.has(endingOf(file));
const isTensors = (file) => TENSOR_ENDINGS.includes(endingOf(file));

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

// The slots for files that were dropped together, or outside the boxes.
function sortedIntoSlots(files) {
  const [models, tensors] = [files.filter(isModel), files.filter(isTensors)];
  const rest = files.filter((file) => !isModel(file) && !isTensors(file));
  const onnx = models.filter((model) => endingOf(model) === "onnx").sort((one, other) => other.name.length - one.name.length);
  const ownerOf = (file) => onnx.find((model) => file.name.startsWith(model.name.slice(0, -".onnx".length)));
  const dataOf = (model) => rest.filter((file) => ownerOf(file) === model);
  const stray = rest.find((file) => !ownerOf(file));
  if (stray) throw new Error(`${stray.name} is neither a model (.onnx, .tflite or .tosa) nor a file of tensors (.npy, .npz or .safetensors).`);
  if (models.length > 2) throw new Error(`That is ${models.length} models. Drop one or two.`);
  const sorted = {};
  const free = models.length === 1 && !tensors.length && slots.model.length ? ["other"] : ["model", "other"];
  models.forEach((model, place) => (sorted[free[place]] = [model, ...dataOf(model)]));
  const hasOther = sorted.other || (!sorted.model && slots.other.length);
  for (const file of tensors) (sorted[hasOther || /^inputs?(\b|[_\d])/i.test(file.name) ? "inputs" : "other"] ??= []).push(file);
  return sorted;
}

function showSlots() {
  for (const [slot, files] of Object.entries(slots)) {
    const box = document.querySelector(`[data-slot=${slot}]`);
    const names = files.slice(0, 4).map((file) => file.name).join(", ");
    box.querySelector(".chosen").textContent = files.length > 4 ? `${names} and ${files.length - 4} more` : names;
    box.querySelector(".clear").hidden = !files.length;
  }
}

// Without a slot, each file goes where its kind suggests. Files that do not fit leave the slots as they were.
function takeFiles(files, slot) {
  const isMixed = files.filter(isModel).length > 1 || (files.some(isModel) && files.some(isTensors));
  Object.assign(slots, slot && !isMixed ? { [slot]: checkedFor(slot, files) } : sortedIntoSlots(files));
  showSlots();
}
