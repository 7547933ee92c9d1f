// Charts of the difference between readings of /status. They begin when the page is opened.

const MIN_SPAN_SECONDS = 30;
const MAX_SPAN_SECONDS = 300;
const WINDOW = 5; // Each point covers this many readings.

const increase = (a, b, name) => Math.max(0, b.totals[name] - a.totals[name]);
const rate = (name) => (a, b) => increase(a, b, name) / (b.time - a.time);
const hitRate = (a, b) => increase(a, b, "cached_tokens") / increase(a, b, "prompt_tokens");

// Interpolates within a bucket, as Prometheus does.
const quantile = (name, share) => (a, b) => {
  const { bounds, counts } = b.totals[name];
  const gained = counts.map((n, i) => Math.max(0, n - a.totals[name].counts[i]));
  let rank = share * gained.reduce((sum, n) => sum + n, 0);
  for (const [i, n] of gained.entries()) {
    const low = bounds[i - 1] ?? 0;
    if (n && rank <= n) return low + (((bounds[i] ?? low) - low) * rank) / n;
    rank -= n;
  }
  return NaN;
};

const latency = (name) => [["p50", "violet", quantile(name, 0.5)], ["p99", "warn", quantile(name, 0.99)]];

// Each line is [label, tone, (earlier, later) => value]. The first gives the card its figure.
const CHARTS = [
  { title: "Requests a second", format: count, lines: [["ended", "blue", rate("requests")], ["failed", "bad", rate("errors")]] },
  { title: "Tokens a second", format: count, lines: [["generated", "teal", rate("completion_tokens")]] },
  { title: "Load", format: count, lines: [["in flight", "blue", (_, b) => b.inFlight], ["queued", "warn", (_, b) => b.queued]] },
  { title: "Time to first token", format: duration, lines: latency("first_token") },
  { title: "Time between tokens", format: duration, lines: latency("inter_token") },
  { title: "Cache hits", format: percent, ceiling: 1, lines: [["of prompt tokens", "teal", hitRate]] },
];

function svg(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value || 1));
  return [1, 1.5, 2, 3, 4, 5, 6, 8, 10].find((step) => step * unit >= value) * unit;
}

// A reading with no value breaks the line.
function shapes(xs, values, ceiling, tone, filled) {
  const runs = [[]];
  values.forEach((value, i) => (Number.isFinite(value) ? runs.at(-1).push([xs[i], 1 - value / ceiling]) : runs.push([])));
  return runs.filter((run) => run.length).flatMap((run) => {
    const d = `M${run[0]}L${run.join("L")}`;
    const area = svg("path", { class: `area ${tone}`, d: `${d}V1H${run[0][0]}Z` });
    return [...(filled ? [area] : []), svg("path", { class: `line ${tone}`, d })];
  });
}

function drawCharts(readings) {
  const now = readings.at(-1).time;
  const span = Math.max(MIN_SPAN_SECONDS, now - (readings[1] ?? readings[0]).time);
  const xs = readings.map((reading) => 1 - (now - reading.time) / span).slice(1);
  const cards = CHARTS.map(({ title, format, lines, ceiling }) => {
    const series = lines.map(([, , value]) => readings.slice(1).map((b, i) => value(readings[Math.max(0, i + 1 - WINDOW)], b)));
    const top = ceiling ?? roundUp(Math.max(0, ...series.flat().filter(Number.isFinite)));
    const drawn = (i) => i === 0 || series[i].some(Boolean);
    const paths = lines.map(([, tone], i) => (drawn(i) ? shapes(xs, series[i], top, tone, i === 0) : [])).reverse().flat();
    const legend = lines.slice(1).flatMap(([label, tone], i) => [el("i", tone), `${label} ${format(series[i + 1].at(-1))}`]);
    return el(
      "section", "",
      el("h2", "", title, el("span", "legend", ...legend)),
      el("div", "figure", format(series[0].at(-1)), el("small", "", lines[0][0])),
      el("div", "plot", svg("svg", { viewBox: "0 0 1 1", preserveAspectRatio: "none", "aria-hidden": true }, ...paths), el("span", "", format(top))),
    );
  });
  byId("charts").replaceChildren(...cards);
  return span;
}
