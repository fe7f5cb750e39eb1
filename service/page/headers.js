// What a file of tensors holds, from its header alone. The service reads the rest, and refuses a damaged file.

const MOST_HEADER_BYTES = 2 ** 20;
const ZIP_ENTRY = { signature: /PK\x01\x02/g, nameLengthAt: 28, nameAt: 46 };

const bytesOf = async (blob) => new Uint8Array(await blob.arrayBuffer());
const stemOf = (name) => name.replace(/\.[^.]*$/, "");

// Each gives a list of {name, shape}. A .npz file's directory has no shapes.
const HEADER_READERS = {
  async npy(file) {
    const [, sizes] = /'shape': \((.*?)\)/.exec(await file.slice(0, 4096).text());
    return [{ name: stemOf(file.name), shape: (sizes.match(/\d+/g) ?? []).map(Number) }];
  },
  async npz(file) {
    const tail = await bytesOf(file.slice(-MOST_HEADER_BYTES));
    return [...new TextDecoder("latin1").decode(tail).matchAll(ZIP_ENTRY.signature)].map(({ index }) => {
      const [start, length] = [index + ZIP_ENTRY.nameAt, new DataView(tail.buffer).getUint16(index + ZIP_ENTRY.nameLengthAt, true)];
      return { name: stemOf(new TextDecoder().decode(tail.subarray(start, start + length))) };
    });
  },
  async safetensors(file) {
    const length = new DataView(await file.slice(0, 8).arrayBuffer()).getUint32(0, true);
    const { __metadata__, ...tensors } = JSON.parse(await file.slice(8, 8 + Math.min(length, MOST_HEADER_BYTES)).text());
    return Object.entries(tensors).map(([name, { shape }]) => ({ name, shape }));
  },
};

const tensorsIn = (file) => HEADER_READERS[endingOf(file)](file).catch(() => []);
