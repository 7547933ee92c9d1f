// Charts of the points that the coordinator keeps. Each card's figures come from /status.

const KEPT_SECONDS = 3600;
const GAP_SECONDS = 12; // Points come every 5 s, so a longer gap means that the coordinator was away.
const MIN_SPAN_SECONDS = 60;
let points = [];
let spanSeconds = 300;

const latency = (name) => [
  ["p50", "violet", `${name}_p50`, ({ traffic }) => traffic.all[name].p50],
  ["p99", "warn", `${name}_p99`, ({ traffic }) => traffic.all[name].p99],
];

// Each line is [label, tone, column of the points, status => figure]. The first line gives the card its main figure.
const CHARTS = [
  {
    key: "requests", title: "Requests a second", format: count,
    lines: [
      ["ended", "blue", "requests", ({ traffic }) => traffic.all.requests_per_second],
      ["failed", "bad", "failures", ({ traffic }) => traffic.all.failures_per_second],
    ],
  },
  {
    key: "tokens", title: "Tokens a second", format: count,
    lines: [["generated", "teal", "tokens", ({ traffic }) => traffic.all.tokens_per_second]],
  },
  {
    key: "load", title: "Open requests", format: count,
    lines: [["open", "blue", "in_flight", ({ traffic }) => traffic.in_flight], ["queued", "warn", "queued", ({ queued }) => queued]],
  },
  {
    key: "cache", title: "Cache hits", format: percent, ceiling: 1, unknown: "no engine reported any figure",
    lines: [["of prompt tokens", "teal", "cached_share", ({ traffic }) => traffic.all.cached_share]],
  },
  { key: "first_token", title: "Time to first token", format: duration, unknown: "no stream began", lines: latency("first_token") },
  { key: "inter_token", title: "Time between tokens", format: duration, unknown: "no stream ran", lines: latency("inter_token") },
  { key: "duration", title: "Time to the last byte", format: duration, unknown: "no request succeeded", lines: latency("duration") },
];

function svg(tag, attributes, ...children) {
  const node = withAttributes(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes);
  node.append(...children);
  return node;
}

function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value || 1));
  return ([1, 1.5, 2, 3, 4, 5, 6, 8].find((step) => step * unit >= value) ?? 10) * unit;
}

// An unknown value breaks the line, and so does a time with no points.
function runsOf(shown, column) {
  const runs = [];
  shown.forEach((point, i) => {
    if (point[column] === null) return;
    const before = shown[i - 1];
    if (!before || before[column] === null || point.time - before.time > GAP_SECONDS) runs.push([]);
    runs.at(-1).push(point);
  });
  return runs;
}

function plot({ title, format, lines, ceiling }, shown, now, span) {
  const highest = Math.max(0, ...lines.flatMap(([, , column]) => shown.map((point) => point[column] ?? 0)));
  const top = ceiling ?? roundUp(highest);
  const x = (point) => (1 - (now - point.time) / span).toFixed(4);
  const paths = lines.flatMap(([, tone, column], i) => {
    if (i > 0 && !shown.some((point) => point[column])) return [];
    const runs = runsOf(shown, column).map((run) => run.map((point) => [x(point), (1 - point[column] / top).toFixed(4)]));
    const outline = (run) => `M${run[0]}L${run.join("L")}`;
    const line = svg("path", { class: `line ${tone}`, d: runs.map(outline).join("") });
    const area = runs.map((run) => `${outline(run)}V1H${run[0][0]}Z`).join("");
    return i === 0 ? [line, svg("path", { class: `area ${tone}`, d: area })] : [line];
  });
  const label = `${title} over the last ${Math.round(span / 60)} minutes, at most ${format(highest)}`;
  const picture = svg("svg", { viewBox: "0 0 1 1", preserveAspectRatio: "none", role: "img", "aria-label": label }, ...paths.reverse());
  const times = [1, 0.5, 0].map((share) => el("span", "", new Date((now - share * span) * 1000).toLocaleTimeString("en-GB")));
  return [el("div", "plot", picture, el("span", "", highest || ceiling ? format(top) : "")), el("div", "axis", ...times)];
}

function drawCharts(status) {
  const age = status.time - (points[0]?.time ?? status.time);
  const span = Math.min(spanSeconds, Math.max(MIN_SPAN_SECONDS, age));
  const shown = points.filter((point) => status.time - point.time <= span);
  const cards = CHARTS.map((chart) => {
    const [[label, , , figureOf], ...others] = chart.lines;
    const figure = figureOf(status);
    const legend = others.flatMap(([name, tone, , valueOf]) => [el("i", tone), `${name} ${chart.format(valueOf(status))}`]);
    const note = figure === null && chart.unknown ? `${chart.unknown} in the last minute` : label;
    const card = el(
      "section", "",
      el("h2", "", chart.title, el("span", "legend", ...legend)),
      el("div", "figure", el("span", "", chart.format(figure)), el("small", "", note)),
      ...plot(chart, shown, status.time, span),
    );
    return withAttributes(card, { "data-key": chart.key });
  });
  update(byId("charts"), ...cards);
}

async function readPoints(now) {
  points = points.filter((point) => point.time > now - KEPT_SECONDS && point.time <= now + GAP_SECONDS);
  const history = await call(`history?since=${points.at(-1)?.time ?? 0}`);
  points.push(...history.points.map((values) => Object.fromEntries(history.columns.map((name, i) => [name, values[i]]))));
}

actions.span = (seconds, source) => {
  spanSeconds = Number(seconds);
  for (const each of byId("spans").children) each.setAttribute("aria-pressed", each === source);
  if (latestStatus) drawCharts(latestStatus);
};
