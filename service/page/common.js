// What every part of the page uses: making elements, and writing numbers and sentences.

const TYPING_PAUSE_MS = 200;

const byId = (id) => document.getElementById(id);

// Text only ever reaches the document as a text node.
function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

function svgElement(tag, attributes, ...children) {
  const made = document.createElementNS(byId("curves").namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

function say(id, text, mood = "") {
  byId(id).textContent = text;
  byId(id).className = `summary ${mood}`;
}

const grouped = (count) => count.toLocaleString("en");
const counted = (count, noun) => `${grouped(count)} ${noun}${count === 1 ? "" : "s"}`;
const verb = (count, plural) => (count === 1 ? `${plural}s` : plural);
const sentences = (...texts) => texts.filter(Boolean).map((text) => text.replace(/\.?$/, ".")).join(" ");
const listed = (words) => new Intl.ListFormat("en-GB").format(words);
const roughly = (value) => String(Number(value.toPrecision(3)));
const bracketed = (numbers) => `[${numbers.join(", ")}]`;
const sizeOf = (shape) => shape.reduce((size, length) => size * length, 1);
const isFloat = (dtype) => dtype.includes("float");
const clamp = (value, least, most) => Math.max(least, Math.min(value, most));

function indexAt(place, shape) {
  return shape.map((length, axis) => Math.floor(place / sizeOf(shape.slice(axis + 1))) % length);
}

// The fewest digits that tell a float from its neighbours, but never zeros in place of an integer's digits.
function numberText(value, dtype) {
  if (value === null) return "not finite"; // What JSON makes of NaN and the infinities, unless they come as strings
  if (Object.is(value, -0)) return "-0";
  if (typeof value !== "number" || !Number.isFinite(value)) return String(value);
  if (Number.isInteger(value) && Math.abs(value) < 1e16) return String(BigInt(value));
  let short = value;
  if (isFloat(dtype) && dtype !== "float64" && Math.fround(value) === value) {
    const shorter = [1, 2, 3, 4, 5, 6, 7, 8, 9].map((digits) => Number(value.toPrecision(digits)));
    short = shorter.find((each) => Math.fround(each) === value);
  }
  return Number.isInteger(value) ? short.toExponential() : String(short);
}

// Scrolls one box, and never the page, until something in it is in view.
function reveal(inner, box) {
  const [part, whole] = [inner.getBoundingClientRect(), box.getBoundingClientRect()];
  if (part.left < whole.left || part.right > whole.right) box.scrollLeft += part.left - whole.left - (whole.width - part.width) / 2;
  if (part.top < whole.top || part.bottom > whole.bottom) box.scrollTop += part.top - whole.top - (whole.height - part.height) / 2;
}
