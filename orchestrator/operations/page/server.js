// Calls to the admin routes, and the key for them.

// A router waits 3 s for a worker or for Ray, and then answers without them.
const ANSWER_MS = 6000;

class NoAnswer extends Error {}
class Refused extends Error {
  constructor(status, { message, code }) {
    super(message);
    Object.assign(this, { status, code, isAboutKey: ["invalid_api_key", "not_admin"].includes(code) });
  }
}

// Empty for a key that can go into a header.
function whyUnusable(key) {
  const characters = [...key], at = characters.findIndex((character) => !/[!-~]/.test(character));
  if (at < 0) return "";
  const code = characters[at].codePointAt(0).toString(16).toUpperCase().padStart(4, "0");
  return `Character ${at + 1} of that key is “${characters[at]}” (U+${code}), and a key has only ASCII letters, `
    + "digits and punctuation. An editor or a chat may have changed it, so copy it from its source.";
}

// A browser that blocks cookies throws at the storage. The key then lasts until a reload.
let adminKey = "";
try {
  adminKey = sessionStorage.adminKey ?? "";
} catch {}
if (whyUnusable(adminKey)) setKey("");

function setKey(key) {
  adminKey = key;
  try {
    sessionStorage.adminKey = key;
  } catch {}
}

// Throws `Refused` if Baton said no, and `NoAnswer` for all else.
async function call(route, body, milliseconds = ANSWER_MS) {
  // A proxy may serve the page under a path, with or without a slash at its end.
  const url = `${location.origin}${location.pathname.replace(/\/$/, "")}/admin/${route}`;
  const headers = adminKey ? { authorization: `Bearer ${adminKey}` } : {};
  const sent = body && { method: "POST", body: JSON.stringify(body) };
  let reply, answer;
  try {
    reply = await fetch(url, { headers, cache: "no-store", signal: AbortSignal.timeout(milliseconds), ...sent });
    answer = await reply.json();
  } catch (error) {
    if (error.name === "TimeoutError") throw new NoAnswer(`The server has not answered in ${milliseconds / 1000} s.`);
    if (!reply) throw new NoAnswer(navigator.onLine ? "The server cannot be reached." : "This device is offline.");
  }
  if (reply.ok && answer) return answer;
  if (answer?.error?.message) throw new Refused(reply.status, answer.error);
  throw new NoAnswer(`Something other than Baton, such as a proxy, answered with status ${reply.status}.`);
}

// Tries twice, since a proxy may have chosen the one router that is gone.
async function read(route, field) {
  async function once() {
    const answer = await call(route);
    if (!answer[field]) throw new NoAnswer("The answer is not from the release of Baton that sent this page. Reload it.");
    return answer;
  }
  return once().catch((error) => (error instanceof NoAnswer ? once() : Promise.reject(error)));
}

function whyRefused(error) {
  if (error.message.includes("BATON_ADMIN_KEY")) {
    return "This server has API keys but no admin key, so no key opens this page. Start it with BATON_ADMIN_KEY set.";
  }
  if (error.code === "not_admin") return "That is an API key. This page needs the admin key, BATON_ADMIN_KEY.";
  return adminKey ? "That key is wrong: this server does not know it." : "";
}
