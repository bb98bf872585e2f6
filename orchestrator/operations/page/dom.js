// Builds and updates elements. What the server says becomes text nodes, never markup.

const $ = (selector) => document.querySelector(selector);

function filled(made, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children.filter((child) => child !== ""));
  return made;
}
const html = (tag, attributes, ...children) => filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// Changes only what differs, so that a selection survives and a screen reader repeats nothing.
function update(parent, ...children) {
  const keyOf = (node) => `${node.nodeName} ${node.dataset?.key}`;
  const wanted = children.filter((child) => child !== "").map((child) => (child instanceof Node ? child : new Text(child)));
  const keys = new Set(wanted.map(keyOf));
  for (const old of [...parent.childNodes]) if (!keys.has(keyOf(old))) old.remove();
  wanted.forEach((node, index) => {
    const old = parent.childNodes[index];
    if (!old || keyOf(old) !== keyOf(node)) parent.insertBefore(node, old ?? null);
    else if (old.isEqualNode(node)) return;
    else if (old instanceof Text) old.data = node.data;
    else {
      for (const name of old.getAttributeNames()) if (!node.hasAttribute(name)) old.removeAttribute(name);
      for (const { name, value } of node.attributes) old.setAttribute(name, value);
      update(old, ...node.childNodes);
    }
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

// `columns` has, for each heading, a function from an item to the contents of its cell.
function updateTable(table, columns, items, keyOf) {
  const cell = (item) => ([label, contents]) =>
    html("td", { "data-label": label }, html("div", {}, ...[contents(item) ?? ""].flat()));
  const row = (item) => html("tr", { "data-key": keyOf(item) }, ...Object.entries(columns).map(cell(item)));
  const headings = html("tr", {}, ...Object.keys(columns).map((label) => html("th", { scope: "col" }, label)));
  update(table, ...(items.length ? [html("thead", {}, headings), html("tbody", {}, ...items.map(row))] : []));
}

// A browser drops the focus of a button that is disabled. Its card keeps it until the button is back.
const parkedFrom = new WeakMap();
function setEnabled(button, enabled) {
  const card = button.closest("[tabindex]");
  if (!enabled && document.activeElement === button) {
    parkedFrom.set(card, button);
    card.focus({ preventScroll: true });
  }
  button.disabled = !enabled;
  if (enabled && parkedFrom.get(card) === button) {
    parkedFrom.delete(card);
    if (document.activeElement === card) button.focus({ preventScroll: true });
  }
}
