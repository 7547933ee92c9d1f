// Elements and formats. Strings only ever become text nodes, since engines choose names and messages.

const byId = (id) => document.getElementById(id);

function el(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

async function get(path) {
  // The page's own URL may hold credentials, which `fetch` refuses.
  const url = new URL(path, location.origin + location.pathname);
  const reply = await fetch(url, { signal: AbortSignal.timeout(4000) });
  const body = await reply.json();
  if (!reply.ok) throw new Error(body.error);
  return body;
}

const orDash = (format) => (value) => (Number.isFinite(value) ? format(value) : "–");
const count = orDash((n) => n.toLocaleString("en", { maximumFractionDigits: n < 10 ? 1 : 0 }));
const percent = orDash((share) => `${Math.round(share * 100)}%`);
const duration = orDash((s) => (s < 1 ? `${count(s * 1000)} ms` : `${count(s)} s`));
const bytes = orDash((n) => (n < 2 ** 30 ? `${count(n / 2 ** 20)} MiB` : `${count(n / 2 ** 30)} GiB`));
const clock = (unix) => new Date(unix * 1000).toLocaleTimeString("en-GB");

const TONES = {
  good: ["ready", "healthy", "ok"],
  warn: ["starting", "draining", "queued", "busy", "rejected"],
  blue: ["running"],
  whole: ["cancelled"],
};

function state(name) {
  const tone = Object.keys(TONES).find((key) => TONES[key].includes(name)) ?? "bad";
  return el("span", `state ${tone}`, name.replaceAll("_", " "));
}

// Each part is [class, share of the width].
function bar(...parts) {
  const segments = parts.map(([className, share]) => {
    const segment = el("i", className);
    segment.style.width = `${share * 100}%`;
    return segment;
  });
  return el("div", "bar", ...segments);
}

// Each column is [heading, item => content, class]. `decorate(row, item)` may return a line to show under the row.
function fill(table, columns, items, empty, decorate = () => "") {
  if (!items.length) return table.replaceChildren(el("caption", "muted", empty));
  const rows = items.flatMap((item) => {
    const cells = columns.map(([, content, className]) => {
      const cell = el("td", className, content(item));
      cell.title = cell.textContent;
      return cell;
    });
    const row = el("tr", "", ...cells);
    const detail = decorate(row, item);
    return detail ? [row, el("tr", "", Object.assign(el("td", "detail", detail), { colSpan: cells.length }))] : [row];
  });
  const headings = columns.map(([heading, , className]) => el("th", className === "number" ? className : "", heading));
  table.replaceChildren(el("thead", "", el("tr", "", ...headings)), el("tbody", "", ...rows));
}
