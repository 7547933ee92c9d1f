// Signing in, the changes that need the admin token, and a process's log.

const CHANGE_SECONDS = 3600; // A load or a drain answers when it is done.
const NOTICE_SECONDS = 8;
const LOG_LINES = 500;
const CHANGES = {
  drain: { group: "workers", doing: "Draining", done: "is draining", effect: "It gets no new requests until it is resumed." },
  resume: { group: "workers", doing: "Resuming", done: "is resumed" },
  restart: { group: "processes", doing: "Restarting", done: "is restarted", effect: "Its requests finish first." },
  load: { group: "models", doing: "Loading", done: "is loaded" },
  unload: { group: "models", doing: "Unloading", done: "is unloaded", effect: "Its requests finish first, and the next one loads it again." },
};
let noticeTimer;
let loggedProcess = "";

// Resolves with the dialog's `returnValue` when it closes.
function ask(dialog) {
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => dialog.addEventListener("close", () => resolve(dialog.returnValue), { once: true }));
}

function setToken(token) {
  if (token) sessionStorage.setItem(TOKEN_ITEM, token);
  else sessionStorage.removeItem(TOKEN_ITEM);
  update(byId("session"), token ? "Sign out" : "Sign in");
}

async function signIn(reason = "") {
  update(byId("token-error"), reason);
  const answer = await ask(byId("token-dialog"));
  byId("token").value = "";
  return answer === "signed in";
}

function tokenProblem(error) {
  if (error.status === 401) return "That is not the admin token.";
  if (error.status === 403) return "This fleet has no admin token. Set admin_token in its settings, and reload it.";
  return error.message;
}

onSubmit("token-form", async () => {
  const token = byId("token").value.trim();
  try {
    if (!fitsHeader(token)) throw new CallError(401, "");
    await call("token/check", { method: "POST", token });
  } catch (error) {
    update(byId("token-error"), tokenProblem(error));
    byId("token").select();
    return;
  }
  setToken(token);
  byId("token-dialog").close("signed in");
});

actions.session = () => (storedToken() ? setToken(null) : signIn());

// A failure stays until it is dismissed.
function notify(tone, text) {
  clearTimeout(noticeTimer);
  byId("notice").className = tone;
  update(byId("notice"), el("span", "", text), link("Dismiss", "dismiss", ""));
  if (tone === "good") noticeTimer = setTimeout(actions.dismiss, NOTICE_SECONDS * 1000);
}

actions.dismiss = () => update(byId("notice"));

async function change(verb, name) {
  const { group, doing, done, effect } = CHANGES[verb];
  if (!storedToken() && !(await signIn())) return;
  if (effect) {
    const title = verb[0].toUpperCase() + verb.slice(1);
    update(byId("question"), `${title} ${name}? ${effect}`);
    update(byId("confirm"), title);
    if ((await ask(byId("confirm-dialog"))) !== "yes") return;
  }
  notify("blue", `${doing} ${name}…`);
  try {
    const signal = AbortSignal.timeout(CHANGE_SECONDS * 1000);
    const reply = await send(`${group}/${encodeURIComponent(name)}/${verb}`, { method: "POST", signal });
    notify("good", reply.status === 202 ? `${doing} ${name} has begun.` : `${name} ${done}.`);
  } catch (error) {
    if (error.status === 401) {
      setToken(null);
      notify("bad", "The admin token has changed. Sign in again.");
    } else if (error.status === 0) {
      notify("warn", `${doing} ${name}: the coordinator gave no answer. The events show whether it was done.`);
    } else {
      notify("bad", `${doing} ${name} failed. ${error.message}`);
    }
  }
}

for (const verb of Object.keys(CHANGES)) actions[verb] = (name) => change(verb, name);

async function drawLog() {
  if (!byId("log-dialog").open) return;
  const name = loggedProcess;
  const view = byId("log");
  const isAtEnd = view.scrollHeight - view.scrollTop - view.clientHeight < 20;
  if (!isAtEnd || holdsSelection(view)) return update(byId("log-note"), "Paused while you read. Scroll to the end to follow it.");
  try {
    const { lines, warning } = await call(`processes/${encodeURIComponent(name)}/log?lines=${LOG_LINES}`);
    if (name !== loggedProcess) return;
    update(byId("log-note"), warning ?? (lines.length ? `Following the last ${LOG_LINES} lines.` : "It has written nothing."));
    update(view, lines.join("\n"));
    view.scrollTop = view.scrollHeight;
  } catch (error) {
    update(byId("log-note"), ...(error.status === 401 ? ["A log needs the admin token. ", link("Sign in", "signInForLog", "")] : [error.message]));
  }
}

actions.signInForLog = () => signIn().then(drawLog);

actions.log = (name) => {
  loggedProcess = name;
  update(byId("log-title"), `Log of ${name}`);
  update(byId("log"));
  byId("log-dialog").showModal();
  drawLog();
};

setToken(storedToken());
