// Reads /status once a second and draws the page from it.

const REQUESTS_SHOWN = 8;
const MIN_LOAD_SCALE = 8;
const readings = [];

function drawWorkers(workers) {
  const peak = Math.max(MIN_LOAD_SCALE, ...workers.map((worker) => worker.in_flight));
  const columns = [
    ["Worker", (w) => w.id],
    ["Role", (w) => w.role],
    ["State", (w) => state(w.state)],
    ["In flight", (w) => count(w.in_flight), "number"],
    ["", (w) => bar(["blue", w.in_flight / peak]), "wide"],
    ["Engine", (w) => w.engine ?? w.kind, "muted"],
    ["Models", (w) => w.models.join(", "), "muted"],
  ];
  fill(byId("workers"), columns, workers, "No worker is registered.", (_, worker) => worker.detail);
}

function drawProcesses(processes) {
  const [earlier, now] = [readings[Math.max(0, readings.length - 1 - WINDOW)], readings.at(-1)];
  const cpu = (p) => ((p.cpu_seconds ?? NaN) - (earlier.cpuSeconds.get(p.pid) ?? NaN)) / (now.time - earlier.time);
  const columns = [
    ["Process", (p) => p.name],
    ["State", (p) => state(p.state)],
    ["Pid", (p) => p.pid ?? "–", "number"],
    ["CPU", (p) => percent(Math.max(0, cpu(p))), "number"],
    ["Memory", (p) => bytes(p.memory_bytes), "number"],
    ["Loop lag", (p) => duration(p.loop_lag_seconds), "number"],
    ["Restarts", (p) => count(p.restarts), "number"],
  ];
  const detail = (_, p) => p.state !== "ready" && [p.detail, ...p.last_output.slice(-3)].join("\n").trim();
  fill(byId("processes"), columns, processes, "", detail);
}

function drawRestarts(restarts) {
  const columns = [["Time", (r) => clock(r.at), "muted"], ["Process", (r) => r.name], ["Cause", (r) => r.cause, "prose"]];
  fill(byId("restarts"), columns, [...restarts].sort((a, b) => b.at - a.at), "Nothing has failed.");
}

function drawHeader(label, tone, summary) {
  Object.assign(byId("state"), { className: `pill ${tone}`, textContent: label });
  byId("summary").textContent = summary;
  document.title = `Fleet: ${label}`;
}

function record({ time, totals, queued, workers, processes }) {
  if (readings.length && time <= readings.at(-1).time) readings.length = 0; // The clock was set back.
  const inFlight = workers.reduce((sum, worker) => sum + worker.in_flight, 0);
  readings.push({ time, totals, queued, inFlight, cpuSeconds: new Map(processes.map((p) => [p.pid, p.cpu_seconds])) });
  while (readings[0].time < time - MAX_SPAN_SECONDS) readings.shift();
}

async function refresh() {
  const [status, timelines] = await Promise.all([get("status"), get(`perf_metrics?limit=${REQUESTS_SHOWN}`)]);
  record(status);
  const span = drawCharts(readings);
  drawHeader(status.ready ? "ready" : "not ready", status.ready ? "good" : "bad", status.summary);
  byId("about").textContent = [status.url, status.policy, `last ${Math.round(span)} s`].filter(Boolean).join(" · ");
  byId("warnings").replaceChildren(...status.warnings.map((warning) => el("li", "", warning)));
  drawWorkers(status.workers);
  drawProcesses(status.processes);
  drawRestarts(status.recent_restarts);
  drawRequests(timelines);
  if (chosenIsOpen) await drawExplanation();
}

for (;;) {
  try {
    await refresh();
    document.body.classList.remove("stale");
  } catch (error) {
    drawHeader("no answer", "warn", `The coordinator cannot be read: ${error.message}`);
    document.body.classList.add("stale");
  }
  await new Promise((resolve) => setTimeout(resolve, 1000));
}
