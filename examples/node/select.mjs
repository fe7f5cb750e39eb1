// npm install && node select.mjs
import { decode, encode } from "@msgpack/msgpack";

const url = process.env.TENSOROPS_URL ?? "http://127.0.0.1:8000";

// A typed array is sent as its bytes, so its dtype and shape go beside it.
const tensor = (dtype, shape, data) => ({ dtype, shape, data });

const response = await fetch(`${url}/v1/ops/onnx.Where`, {
  method: "POST",
  headers: { "content-type": "application/msgpack" },
  body: encode({
    inputs: [tensor("bool", [2], Uint8Array.of(1, 0)), tensor("float32", [2, 2], Float32Array.of(1.5, 2, 3, 4)), -1],
  }),
});
if (!response.ok) throw new Error((await response.json()).detail);

const [output] = decode(await response.arrayBuffer()).outputs;
// The bytes may lie at any offset in the reply, and a Float32Array needs them aligned, so they are copied.
const values = new Float32Array(output.data.slice().buffer);
console.log(JSON.stringify({ shape: output.shape, values: [...values] }));
