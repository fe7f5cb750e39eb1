// Calls to the service. Whatever goes wrong becomes an Error whose message is a sentence for the user.

const routeUrl = (path) => new URL(path, location.href).href;
const apiKey = () => byId("key").value.trim();

// JavaScript's numbers would round a 64-bit integer.
const exactly = (_, value, { source } = {}) =>
  /^-?\d+$/.test(source) && !Number.isSafeInteger(value) ? BigInt(source) : value;

function failure(message, status) {
  return Object.assign(new Error(message), { status, mayPass: !status || status === 429 || status >= 500 });
}

async function call(method, path, { body, type, keepalive } = {}) {
  const key = apiKey();
  if (/[^ -~]/.test(key)) throw failure("This API key has a character that no key can have. Check it above.", 401);
  const headers = { accept: "application/json" };
  if (type) headers["content-type"] = type;
  if (key) headers.authorization = `Bearer ${key}`;
  let response, text, reply;
  try {
    response = await fetch(routeUrl(path), { method, headers, body, keepalive });
    text = await response.text();
  } catch {
    throw failure("No reply came from the service. Check that it is running, and try again.");
  }
  const { ok, status } = response;
  if (status === 204) return null;
  if (status === 401 && key) throw failure("The service did not accept this API key. Check it above.", status);
  if (status === 401) throw failure("This service needs an API key. Enter one above.", status);
  try {
    reply = JSON.parse(text, exactly);
  } catch {
    reply = null; // A proxy's error page, most likely.
  }
  if (ok && reply) return reply;
  if (reply?.code && reply.detail) throw Object.assign(failure(`${reply.title}: ${reply.detail}`, status), { code: reply.code });
  throw failure(`The reply, with HTTP status ${status}, is not the service's own. It may be down; try again.`, ok ? 0 : status);
}
