// Calls to the coordinator. Each failure becomes a `CallError` in plain words.

const READ_SECONDS = 4;
const TOKEN_ITEM = "fleet-admin-token";

class CallError extends Error {
  // `status` is 0 when there was no answer.
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

// The token is never a cookie, so the browser adds it to no other site's request.
const storedToken = () => sessionStorage.getItem(TOKEN_ITEM);

// Only these characters can be sent in a header.
const fitsHeader = (text) => /^[ -~]*$/.test(text);

function sentence(text) {
  return text.charAt(0).toUpperCase() + text.slice(1) + (/[.!?]$/.test(text) ? "" : ".");
}

async function send(path, { token = storedToken(), headers = {}, ...options }) {
  // The page's own URL may hold credentials, which `fetch` refuses.
  const url = new URL(path, location.origin + location.pathname);
  const credentials = token ? { authorization: `Bearer ${token}` } : {};
  let reply;
  try {
    reply = await fetch(url, { ...options, headers: { "x-fleet-page": "1", ...credentials, ...headers } });
  } catch {
    throw new CallError(0, "The coordinator does not answer.");
  }
  if (reply.ok) return reply;
  const error = (await reply.json().catch(() => null))?.error;
  throw new CallError(reply.status, sentence(String(error?.message ?? error ?? `the answer was ${reply.status}`)));
}

async function call(path, { seconds = READ_SECONDS, ...options } = {}) {
  const reply = await send(path, { ...options, signal: AbortSignal.timeout(seconds * 1000) });
  return reply.json().catch(() => {
    throw new CallError(0, "The coordinator's answer broke off.");
  });
}
