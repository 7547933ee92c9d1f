// Reads the coordinator once a second, and draws the page from that.

const USAGE_SECONDS = 3;
const PROBLEMS_SHOWN = 5;
const LEVEL_TONES = { critical: "bad", warning: "warn" };
let latestStatus = null;
let lastContact = null;
let usageReadAt = 0;
let hasAskedForToken = false;

function drawHeader(label, tone, summary, problems) {
  byId("header").className = tone;
  update(byId("state"), label);
  update(byId("summary"), summary);
  const lines = problems.slice(0, PROBLEMS_SHOWN).map(({ level, text }) => el("li", LEVEL_TONES[level], text));
  const more = problems.length - lines.length;
  update(byId("problems"), ...lines, ...(more ? [el("li", "", `And ${more} more.`)] : []));
  document.title = `Fleet: ${label}`;
}

function drawStatus(status) {
  const [worst] = status.problems;
  drawHeader(worst?.label ?? "ready", LEVEL_TONES[worst?.level] ?? "good", status.ready ? status.summary : "", status.problems);
  const about = [status.url, status.policy, status.cluster && `traffic of node-${status.cluster.node} only`];
  update(byId("about"), about.filter(Boolean).join(" · "));
  update(byId("warnings"), ...status.warnings.map((warning) => el("li", "", warning)));
  for (const draw of [drawModels, drawCauses, drawWorkers, drawProcesses, drawChatModels]) draw(status);
}

function drawNoContact(error) {
  const since = lastContact ? `The last contact was at ${clock(lastContact)}, and the figures below are from then.` : "";
  if (error.status === 401) {
    const reason = storedToken() ? "The admin token has changed." : "";
    setToken(null);
    drawHeader("signed out", "warn", "", [{ level: "warning", text: `At this address the page needs the admin token. ${since}` }]);
    if (!hasAskedForToken && !byId("token-dialog").open) signIn(reason);
    hasAskedForToken = true;
  } else if (error.status === 403) {
    drawHeader("no access", "bad", "", [{ level: "critical", text: tokenProblem(error) }]);
  } else {
    const text = `${error.message} ${since} Frontends go on serving without a coordinator.`;
    drawHeader("no contact", "bad", "", [{ level: "critical", text }]);
  }
}

async function refresh() {
  const status = await call("status");
  latestStatus = status;
  lastContact = Date.now() / 1000;
  hasAskedForToken = false;
  document.body.classList.remove("stale");
  drawStatus(status);
  if (Math.abs(status.time - usageReadAt) >= USAGE_SECONDS) {
    usageReadAt = status.time;
    drawUsage(status.time); // Not awaited, so that a slow store holds nothing else up.
  }
  const parts = {
    charts: readPoints(status.time).then(() => drawCharts(status)),
    events: drawEvents(),
    failures: drawFailures(),
    requests: drawRequests(status.time),
    explanation: refreshExplanation(),
    log: drawLog(),
  };
  // A part that cannot be read is greyed out, and leaves the others alone.
  await Promise.all(Object.entries(parts).map(async ([id, drawing]) => {
    const isStale = await drawing.then(() => false, (error) => {
      if (!(error instanceof CallError)) reportError(error);
      return true;
    });
    byId(id).classList.toggle("stale", isStale);
  }));
}

for (;;) {
  try {
    await refresh();
  } catch (error) {
    if (!(error instanceof CallError)) reportError(error);
    drawNoContact(error);
    document.body.classList.add("stale");
  }
  await new Promise((resolve) => setTimeout(resolve, 1000));
}
