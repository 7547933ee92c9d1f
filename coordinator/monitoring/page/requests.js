// Recent requests, and the timeline and routing of the chosen one. Ids stay strings: they pass 2^53.

const PHASES = ["queue", "prefill", "transfer", "decode"];
let chosenId = "";
let chosenIsOpen = false;

// The time that no finished phase explains is the phase that is running or, with no first token to see, all of the work.
function phases(timeline) {
  const known = PHASES.filter((name) => timeline[name] !== null).map((name) => [name, timeline[name]]);
  if (timeline.decode !== null) return known;
  const total = timeline.total ?? (readings.at(-1)?.time ?? 0) - timeline.started_at;
  const running = { queued: "queue", running: timeline.prefill !== null && "decode" }[timeline.outcome];
  return [...known, [running || "whole", Math.max(0, total - known.reduce((sum, [, s]) => sum + s, 0))]];
}

const elapsed = (timeline) => phases(timeline).reduce((sum, [, seconds]) => sum + seconds, 0);
const timelineBar = (timeline, scale) => bar(...phases(timeline).map(([name, s]) => [name, s / (scale || 1)]));

function drawRequests(timelines) {
  const table = byId("requests");
  // Rows hold still under the pointer and the keyboard, so that one can be picked.
  if (table.tBodies.length && table.matches(":hover, :has(:focus-visible)")) return;
  const longest = Math.max(...timelines.map(elapsed));
  const columns = [
    ["Request", (t) => el("button", "mono", t.request_id)],
    ["Worker", (t) => Object.values(t.workers).join(" → ") || "–"],
    ["Outcome", (t) => state(t.outcome)],
    ["Timeline", (t) => timelineBar(t, longest), "wide"],
    ["Total", (t) => duration(t.total), "number"],
  ];
  fill(table, columns, timelines, "No request yet.", (row, timeline) => {
    row.addEventListener("click", () => choose(timeline.request_id));
  });
}

function selectionView(selection) {
  const table = el("table");
  const columns = [
    ["Candidate", (c) => c.worker],
    ["Cached", (c) => percent(c.cached_share), "number"],
    ["", (c) => bar(["teal", c.cached_share]), "wide"],
    ["In flight", (c) => count(c.in_flight), "number"],
    ["Booked prefill", (c) => count(c.pending_tokens), "number"],
    ["Score", (c) => count(c.score), "number"],
  ];
  fill(table, columns, selection.candidates, "", (row, candidate) => void row.classList.toggle("chosen", candidate.chosen));
  const leg = { context: "Prefill", generation: "Decode" }[selection.role] ?? "Sent";
  const where = selection.worker ? `${leg} to ${selection.worker} by ${selection.policy}` : "No worker was chosen";
  const excluded = selection.excluded.length ? ` (not ${selection.excluded.join(", ")})` : "";
  const reason = el("span", "muted", selection.reason ? `: ${selection.reason}` : "", excluded);
  return [el("p", "", where, reason, state(selection.outcome)), el("div", "scroll", table)];
}

function explanationView({ timeline, selections }) {
  const tokens = [["prompt", timeline.prompt_tokens], ["cached", timeline.cached_tokens], ["generated", timeline.completion_tokens]]
    .filter(([, n]) => n !== null)
    .map(([name, n]) => `${count(n)} ${name}`);
  const legend = phases(timeline).flatMap(([name, s]) => [el("i", name), `${name === "whole" ? "on the worker" : name} ${duration(s)} `]);
  return [
    el("p", "muted", [clock(timeline.started_at), timeline.model, ...tokens].join(" · ")),
    timelineBar(timeline, elapsed(timeline)),
    el("span", "legend", ...legend),
    ...selections.flatMap(selectionView),
  ];
}

async function drawExplanation() {
  const id = chosenId;
  let view;
  try {
    const explanation = await get(`explain/${encodeURIComponent(id)}`);
    chosenIsOpen = explanation.timeline.total === null;
    view = explanationView(explanation);
  } catch (error) {
    view = [el("p", "muted", error.message)];
  }
  if (id === chosenId) byId("explanation").replaceChildren(...view);
}

function choose(id) {
  byId("lookup").value = chosenId = id;
  chosenIsOpen = false;
  if (id) drawExplanation();
}

byId("lookup").addEventListener("change", (event) => choose(event.target.value.trim()));
