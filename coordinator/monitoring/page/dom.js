// Elements and formats. Strings only ever become text nodes, since clients and engines choose names and messages.

const byId = (id) => document.getElementById(id);

function el(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

function withAttributes(node, attributes) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  return node;
}

// A button names its handler here rather than holding a listener, so that `update` can keep the button.
const actions = { close: (_, source) => source.closest("dialog").close() };

function button(text, action, value, { className = "", label = `${text} ${value}` } = {}) {
  return withAttributes(el("button", className, text), { "data-action": action, "data-value": value, "aria-label": label });
}

const link = (text, action, value) => button(text, action, value, { className: "link", label: text });

document.addEventListener("click", (event) => {
  const source = event.target.closest("[data-action]");
  if (source) actions[source.dataset.action](source.dataset.value, source);
});

function onSubmit(id, handler) {
  byId(id).addEventListener("submit", (event) => {
    event.preventDefault();
    handler();
  });
}

// Makes `parent` hold these children by changing only what differs, which keeps the selection, the focus and the
// scroll. An element with a `data-key` is matched by that key, and any other node by its place.
function update(parent, ...children) {
  const wanted = [...el("div", "", ...children).childNodes];
  const keyOf = (node, place) => `${node.nodeName} ${node.dataset?.key ?? `#${place}`}`;
  const wantedKeys = new Set(wanted.map(keyOf));
  const kept = new Map();
  [...parent.childNodes].forEach((node, place) => {
    const key = keyOf(node, place);
    if (wantedKeys.has(key) && !kept.has(key)) kept.set(key, node);
    else node.remove();
  });
  wanted.forEach((model, place) => {
    const key = keyOf(model, place);
    const node = kept.get(key) ?? model;
    kept.delete(key);
    if (node !== model) copyInto(node, model);
    if (parent.childNodes[place] !== node) parent.insertBefore(node, parent.childNodes[place] ?? null);
  });
}

function copyInto(node, model) {
  if (node.isEqualNode(model)) return;
  if (node.nodeType === Node.TEXT_NODE) {
    node.data = model.data;
    return;
  }
  for (const name of node.getAttributeNames()) if (!model.hasAttribute(name)) node.removeAttribute(name);
  for (const { name, value } of model.attributes) {
    // The page's security policy refuses a style that is set as an attribute.
    if (name === "style") node.style.cssText = value;
    else if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  }
  update(node, ...model.childNodes);
}

const orDash = (format) => (value) => (Number.isFinite(value) ? format(value) : "–");
const count = orDash((n) => n.toLocaleString("en", { maximumFractionDigits: n < 1 ? 2 : n < 100 ? 1 : 0 }));
const percent = orDash((share) => `${Math.round(share * 100)}%`);
const digits = (n) => n.toLocaleString("en", { maximumSignificantDigits: 3 });
const duration = orDash((s) => (s < 1 ? `${digits(Math.round(s * 1e5) / 100)} ms` : `${digits(s)} s`));
const bytes = orDash((n) => (n < 2 ** 30 ? `${digits(n / 2 ** 20)} MiB` : `${digits(n / 2 ** 30)} GiB`));

function clock(unix) {
  const date = new Date(unix * 1000);
  const isToday = date.toDateString() === new Date().toDateString();
  const day = isToday ? "" : `${date.toLocaleDateString("en-GB", { day: "numeric", month: "short" })} `;
  return day + date.toLocaleTimeString("en-GB");
}

const TONES = {
  good: ["ready", "healthy", "ok", "recovery"],
  warn: ["starting", "loading", "draining", "queued", "busy", "rejected", "restart", "drain"],
  blue: ["running", "load", "scaling", "reload"],
  plain: ["cancelled", "unloaded", "sleeping", "stopped"],
};

function state(name) {
  const tone = Object.keys(TONES).find((key) => TONES[key].includes(name)) ?? "bad";
  return el("span", `state ${tone}`, name.replaceAll("_", " "));
}

// Each part is [class, share of the width].
function bar(...parts) {
  const segments = parts.map(([className, share]) => {
    const segment = el("i", className);
    segment.style.width = `${(share * 100).toFixed(1)}%`;
    return segment;
  });
  return el("div", "bar", ...segments);
}

// Each column is [heading, item => content, class]. `detail(item)` may give a line to show under the item's row.
function fill(table, columns, items, { key, empty = "", detail = () => "", rowClass = () => "" }) {
  if (!items.length) return update(table, el("caption", "muted", empty));
  const rows = items.flatMap((item) => {
    const cells = columns.map(([heading, content, className]) =>
      withAttributes(el("td", className, ...[content(item)].flat()), { "data-label": heading }),
    );
    const row = withAttributes(el("tr", rowClass(item), ...cells), { "data-key": key(item) });
    const text = detail(item);
    if (!text) return [row];
    const cell = withAttributes(el("td", "", text), { colspan: cells.length });
    return [row, withAttributes(el("tr", "detail", cell), { "data-key": `${key(item)} detail` })];
  });
  const headings = columns.map(([heading, , className]) =>
    withAttributes(el(heading ? "th" : "td", className, heading), heading ? { scope: "col" } : {}),
  );
  update(table, el("thead", "", el("tr", "", ...headings)), el("tbody", "", ...rows));
}

function holdsSelection(node) {
  const selection = getSelection();
  return !selection.isCollapsed && node.contains(selection.anchorNode);
}
