// Makes up a program's inputs, the same each time.

const SEED = 1;
const MOST_MADE_UP = 2 ** 21; // As JSON, these fit in the text that the service takes by default.

// Mulberry32: numbers from 0 up to 1.
function randomNumbers(seed) {
  return () => {
    seed = (seed + 0x6d2b79f5) | 0;
    let mixed = Math.imul(seed ^ (seed >>> 15), seed | 1);
    mixed ^= mixed + Math.imul(mixed ^ (mixed >>> 7), mixed | 61);
    return ((mixed ^ (mixed >>> 14)) >>> 0) / 2 ** 32;
  };
}

// 8-bit integers are most often quantised values, and take their whole range. Wider ones may be indices, and stay small.
function randomValue(dtype, fraction) {
  if (isFloat(dtype)) return Number((2 * fraction - 1).toFixed(7));
  if (dtype === "bool") return fraction < 0.5;
  const [least, count] = { int8: [-128, 256], uint8: [0, 256] }[dtype] ?? [0, 10];
  return least + Math.floor(fraction * count);
}

// The inputs by name, and a sentence that says what they are.
function seededInputs(ports) {
  const next = randomNumbers(SEED);
  const needed = ports.filter((port) => !port.optional);
  let total = 0;
  const made = needed.map(({ name, dtype, shape: declared }) => {
    if (!dtype || !declared) throw new Error(`The model declares no dtype or shape for its input ${name}. Add input files.`);
    const shape = declared.map((length) => length ?? 1);
    total += sizeOf(shape);
    if (total > MOST_MADE_UP) throw new Error(`The model's inputs have over ${grouped(MOST_MADE_UP)} elements, too many to make up here. Add input files.`);
    return [name, { dtype, shape, data: Array.from({ length: sizeOf(shape) }, () => randomValue(dtype, next())) }];
  });
  const each = made.map(([name, { dtype, shape }]) => `${name} (${dtype} ${bracketed(shape)})`);
  const free = needed.some((port) => port.shape.includes(null)) ? " A size that the model leaves free is 1." : "";
  const note = `With no input files, the browser made up random values, from seed ${SEED}, for ${listed(each)}.${free}`;
  return { inputs: Object.fromEntries(made), note };
}
