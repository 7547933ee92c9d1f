// Failures, recent requests, and one request's explanation. Ids stay strings: they pass 2^53.

const LIST_LENGTH = 100;
const PHASES = {
  frontend: "in the frontend",
  retries: "failed attempts",
  queue: "queue",
  prefill: "prefill",
  transfer: "transfer",
  decode: "decode",
  worker: "on the worker",
};
let chosenCause = "";
let explained = { id: "", isRunning: false };

// A list holds still, and says so, while a row is being picked or copied.
function fillUnlessPaused(name, draw, note = "") {
  const table = byId(name);
  const isPointedAt = matchMedia("(hover: hover)").matches && table.matches(":hover");
  const isInUse = isPointedAt || table.matches(":has(:focus-visible)") || holdsSelection(table);
  const isPaused = table.tBodies.length > 0 && isInUse;
  update(byId(`${name}-note`), isPaused ? el("span", "state warn", "paused while you are in the list") : note);
  if (!isPaused) draw(table);
}

function drawCauses({ failures, totals }) {
  const hangUps = totals.hang_ups ? `; ${count(totals.hang_ups)} more ended when the client hung up` : "";
  update(byId("failure-totals"), `${count(totals.failures)} failed since the fleet started${hangUps}`);
  const filter = (f) => withAttributes(link(f.cause_text, "filterFailures", f.cause), { "aria-pressed": f.cause === chosenCause });
  const columns = [
    ["Status", (f) => f.status],
    ["Cause", filter, "prose"],
    ["Last minute", (f) => count(f.last_minute), "number"],
    ["Total", (f) => count(f.total), "number"],
  ];
  const rowClass = (f) => (f.cause === chosenCause ? "chosen" : "");
  fill(byId("causes"), columns, failures, { key: (f) => `${f.status} ${f.cause}`, empty: "No request has failed.", rowClass });
  byId("failures-heading").hidden = !failures.length;
}

async function drawFailures() {
  const cause = chosenCause;
  const { failures } = await call(`failures?limit=${LIST_LENGTH}${cause && `&cause=${cause}`}`);
  if (cause !== chosenCause) return;
  const columns = [
    ["Time", (f) => button(clock(f.started_at), "explain", f.request_id, { className: "link", label: `Explain request ${f.request_id}` })],
    ["Status", (f) => f.status],
    ["Model", (f) => f.model ?? "–", "name"],
    ["Message", (f) => el("div", "clamped", f.message ?? f.cause_text), "prose"],
  ];
  const draw = (table) => fill(table, columns, failures, { key: (f) => f.request_id, empty: cause && "None of these is kept any more." });
  fillUnlessPaused("failures", draw, cause && link("Show every cause", "filterFailures", cause));
}

actions.filterFailures = (cause) => {
  chosenCause = cause === chosenCause ? "" : cause;
  drawCauses(latestStatus);
  drawFailures().catch(() => {}); // The header reports a coordinator that does not answer.
};

async function drawRequests(now) {
  const timelines = await call(`perf_metrics?limit=${LIST_LENGTH}`);
  const elapsed = (t) => t.total ?? Math.max(0, now - t.started_at);
  const longest = Math.max(...timelines.map(elapsed)) || 1;
  function timelineBar(t) {
    const known = Object.keys(PHASES).filter((name) => t[name]).map((name) => [name, t[name] / longest]);
    const running = t.outcome === "queued" ? "queue" : t.prefill === null ? "worker" : "decode";
    return bar(...known, [running, Math.max(0, elapsed(t) / longest - known.reduce((sum, [, share]) => sum + share, 0))]);
  }
  const columns = [
    ["Request", (t) => link(t.request_id, "explain", t.request_id), "mono"],
    ["Model", (t) => t.model, "name"],
    ["Outcome", (t) => state(t.outcome)],
    ["Timeline", timelineBar, "wide"],
    ["Total", (t) => duration(t.total), "number"],
  ];
  const draw = (table) => fill(table, columns, timelines, { key: (t) => t.request_id, empty: "This coordinator has placed no request yet." });
  fillUnlessPaused("requests", draw);
}

function selectionView(selection) {
  const table = el("table");
  const columns = [
    ["Candidate", (c) => c.worker],
    ["Cached", (c) => percent(c.cached_share), "number"],
    ["In flight", (c) => count(c.in_flight), "number"],
    ["Booked prefill", (c) => count(c.pending_tokens), "number"],
    ["Score", (c) => count(c.score), "number"],
  ];
  fill(table, columns, selection.candidates, { key: (c) => c.worker, rowClass: (c) => (c.chosen ? "chosen" : "") });
  const leg = { context: "Prefill", generation: "Decode" }[selection.role] ?? "Sent";
  const where = selection.worker ? `${leg} to ${selection.worker} by ${selection.policy}` : "No worker was chosen";
  const excluded = selection.excluded.length ? ` (not ${selection.excluded.join(", ")})` : "";
  const reason = el("span", "muted", selection.reason ? `: ${selection.reason}` : "", excluded);
  return [el("p", "", where, reason, " ", state(selection.outcome)), el("div", "scroll", table)];
}

function verdict({ status, cause_text: causeText, timeline }) {
  if (status === null) return state(timeline.outcome);
  if (status === 499) return el("span", "state plain", "499: the client hung up");
  return el("span", status < 400 ? "state good" : "state bad", causeText ? `${status}: ${causeText}` : status);
}

function explanationView(request) {
  const { timeline, phases } = request;
  const tokens = ["prompt", "cached", "completion"].map((name) => `${name} ${timeline[`${name}_tokens`]?.toLocaleString("en") ?? "unknown"}`);
  const earlier = request.same_client_id.flatMap((id) => [link(id, "explain", id), " "]);
  const facts = [
    ["Status", verdict(request)],
    [request.cause ? "Message" : "Last failed attempt", request.message],
    ["Arrived", clock(request.started_at)],
    ["Route", request.route],
    ["Model", request.model],
    ["API key", request.key],
    ["Worker", request.worker],
    ["Failed attempts", request.failed_attempts],
    ["Client's id", request.client_request_id],
    ["Earlier, with that id", earlier.length && earlier],
    ["Tokens", tokens.join(", ")],
  ];
  const total = phases.reduce((sum, phase) => sum + phase.seconds, 0);
  return [
    el("dl", "", ...facts.filter(([, value]) => value).flatMap(([name, value]) => [el("dt", "", name), el("dd", "", ...[value].flat())])),
    el("h3", "", `Where the time went: ${duration(total)}`),
    bar(...phases.map(({ name, seconds }) => [name, seconds / (total || 1)])),
    el("span", "legend", ...phases.flatMap(({ name, seconds }) => [el("i", name), `${PHASES[name]} ${duration(seconds)} `])),
    ...request.selections.flatMap(selectionView),
  ];
}

async function drawExplanation() {
  const asked = explained;
  let view;
  try {
    const request = await call(`explain/${encodeURIComponent(asked.id)}`);
    asked.isRunning = request.seconds === null;
    view = explanationView(request);
  } catch (error) {
    view = [el("p", "bad text", error.message)];
  }
  if (asked === explained) update(byId("explanation"), ...view);
}

async function refreshExplanation() {
  if (byId("request-dialog").open && explained.isRunning) await drawExplanation();
}

actions.explain = (id) => {
  explained = { id, isRunning: false };
  update(byId("request-title"), `Request ${id}`);
  update(byId("explanation"));
  byId("request-dialog").showModal();
  drawExplanation();
};

onSubmit("lookup-form", () => actions.explain(byId("lookup").value.trim()));
