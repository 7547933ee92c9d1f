// Models, workers, processes, events and usage.

const MIN_LOAD_SCALE = 8;
const CPU_READINGS = 6;
const DAY_MS = 86_400_000;
const cpuReadings = [];

function replicas({ groups, healthy_workers: healthy, workers }) {
  const sum = (name) => groups.reduce((total, group) => total + group[name], 0);
  const ready = `${healthy} of ${Math.max(workers, sum("replicas"))}`;
  const follows = sum("min_replicas") < sum("max_replicas");
  return follows ? [ready, el("span", "muted", ` (${sum("min_replicas")}–${sum("max_replicas")})`)] : ready;
}

// Fleet can load only the models whose replicas it runs.
function modelButton({ name, state: now, groups }) {
  if (!groups.length) return "";
  return ["ready", "loading", "unavailable"].includes(now) ? button("Unload", "unload", name) : button("Load", "load", name);
}

function drawModels({ model_states: models, traffic }) {
  const of = (model) => (Object.hasOwn(traffic.models, model.name) ? traffic.models[model.name] : null);
  const idleRate = traffic.all.requests_per_second === null ? null : 0;
  const rate = (name) => (model) => count(of(model)?.[name] ?? idleRate);
  const percentiles = (name) => (model) => {
    const { p50, p99 } = of(model)?.[name] ?? {};
    return p50 ? [duration(p50), el("span", "muted", ` / ${duration(p99)}`)] : "–";
  };
  const failed = (model) => (of(model)?.failures ? el("span", "bad text", `${count(of(model).failures)} of ${count(of(model).requests)}`) : "0");
  const columns = [
    ["Model", (m) => m.name, "title"],
    ["State", (m) => state(m.state)],
    ["Healthy replicas", replicas, "number"],
    ["Requests/s", rate("requests_per_second"), "number"],
    ["Tokens/s", rate("tokens_per_second"), "number"],
    ["Failed", failed, "number"],
    ["First token p50 / p99", percentiles("first_token"), "number"],
    ["Last byte p50 / p99", percentiles("duration"), "number"],
    ["Cache hits", (m) => percent(of(m)?.cached_share), "number"],
    ["", modelButton, "buttons"],
  ];
  fill(byId("models"), columns, models, { key: (m) => m.name, empty: "No model is known yet.", detail: (m) => m.detail });
}

function drawWorkers({ workers }) {
  const peak = Math.max(MIN_LOAD_SCALE, ...workers.map((worker) => worker.in_flight));
  const role = { context: " (prefill)", generation: " (decode)" };
  const columns = [
    ["Worker", (w) => [w.id, el("span", "muted", role[w.role] ?? "")], "title"],
    ["State", (w) => state(w.state)],
    ["In flight", (w) => [count(w.in_flight), bar(["blue", w.in_flight / peak])], "number load"],
    ["Engine", (w) => [w.engine ?? w.kind, w.version].filter(Boolean).join(" "), "muted"],
    ["Models", (w) => w.models.join(", "), "muted prose"],
    ["", (w) => (w.state === "draining" ? button("Resume", "resume", w.id) : button("Drain", "drain", w.id)), "buttons"],
  ];
  fill(byId("workers"), columns, workers, { key: (w) => w.id, empty: "No worker is registered.", detail: (w) => w.detail });
}

function drawProcesses({ processes, supervisor, time }) {
  cpuReadings.push({ time, seconds: new Map(processes.map((p) => [p.pid, p.cpu_seconds])) });
  if (cpuReadings.length > CPU_READINGS) cpuReadings.shift();
  const [earlier] = cpuReadings;
  const cpu = (p) => ((p.cpu_seconds ?? NaN) - (earlier.seconds.get(p.pid) ?? NaN)) / (time - earlier.time);
  const columns = [
    ["Process", (p) => p.name, "title"],
    ["State", (p) => state(p.state)],
    ["Version", (p) => p.version || "–", "muted"],
    ["Pid", (p) => p.pid ?? "–", "number"],
    ["CPU", (p) => percent(Math.max(0, cpu(p))), "number"],
    ["Memory", (p) => bytes(p.memory_bytes), "number"],
    ["Lag", (p) => duration(p.loop_lag_seconds), "number"],
    ["Restarts", (p) => count(p.restarts), "number"],
    ["", (p) => [button("Log", "log", p.name), button("Restart", "restart", p.name)], "buttons"],
  ];
  const detail = (p) => p.state !== "ready" && [p.detail, ...p.last_output.slice(-3)].join("\n").trim();
  fill(byId("processes"), columns, processes, { key: (p) => `${p.name} ${p.pid}`, detail });
  const about = supervisor && `Supervisor ${supervisor.version}, pid ${supervisor.pid}, since ${clock(supervisor.started_at)}`;
  update(byId("supervisor"), about ?? "The supervisor's version is unknown.");
}

async function drawEvents() {
  const { events } = await call("events");
  const columns = [["Time", (e) => clock(e.at), "muted"], ["Kind", (e) => state(e.kind)], ["Event", (e) => e.text, "prose"]];
  fill(byId("events"), columns, events, { key: (e) => `${e.at} ${e.text}`, empty: "Nothing has happened yet." });
}

function sumByKeyAndModel(days) {
  const sums = new Map();
  for (const day of days) {
    const name = JSON.stringify([day.key, day.model]);
    const sum = sums.get(name) ?? { name, key: day.key, model: day.model };
    for (const part of ["requests", "prompt_tokens", "cached_tokens", "completion_tokens"]) sum[part] = (sum[part] ?? 0) + day[part];
    sums.set(name, sum);
  }
  return [...sums.values()].sort((a, b) => a.name.localeCompare(b.name));
}

async function drawUsage(now) {
  const day = (daysAgo) => new Date(now * 1000 - daysAgo * DAY_MS).toISOString().slice(0, 10);
  const from = { today: day(0), week: day(6), month: `${day(0).slice(0, 8)}01` }[byId("usage-days").value];
  const columns = [
    ["Key", (u) => u.key || el("span", "muted", "no key"), "title"],
    ["Model", (u) => u.model, "prose"],
    ["Requests", (u) => count(u.requests), "number"],
    ["Prompt", (u) => count(u.prompt_tokens), "number"],
    ["Reported cached", (u) => count(u.cached_tokens), "number"],
    ["Completion", (u) => count(u.completion_tokens), "number"],
  ];
  try {
    const { usage } = await call(`usage?from=${from}&to=${day(0)}`);
    fill(byId("usage"), columns, sumByKeyAndModel(usage), { key: (u) => u.name, empty: "Nothing was used in that time." });
  } catch (error) {
    fill(byId("usage"), columns, [], { empty: `Usage is unknown. ${error.message}` });
  }
}

byId("usage-days").addEventListener("change", () => latestStatus && drawUsage(latestStatus.time));
