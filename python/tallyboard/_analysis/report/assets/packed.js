// The inverse of packing.py.

const TYPES = { u1: Uint8Array, f4: Float32Array, f8: Float64Array };
const unpacked = new WeakMap();

/** A promise of the typed array. Each is unpacked once, when it is first needed. */
export function unpack(packed) {
  if (!unpacked.has(packed)) unpacked.set(packed, decode(packed));
  return unpacked.get(packed);
}

async function decode({ type, differences, data }) {
  const planes = await inflate(data);
  const width = TYPES[type].BYTES_PER_ELEMENT;
  const count = planes.length / width;
  const bytes = new Uint8Array(planes.length);
  for (let plane = 0; plane < width; plane++) {
    for (let i = 0; i < count; i++) bytes[i * width + plane] = planes[plane * count + i];
  }
  if (differences) {
    const bits = new BigUint64Array(bytes.buffer);
    for (let i = 1; i < count; i++) bits[i] += bits[i - 1];
  }
  return new TYPES[type](bytes.buffer);
}

async function inflate(base64) {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  const stream = new Response(bytes).body.pipeThrough(new DecompressionStream("deflate"));
  return new Uint8Array(await new Response(stream).arrayBuffer());
}
