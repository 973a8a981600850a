// Users' text enters the page through these helpers, as text nodes and never as markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

// A copy of a template, with its parts by name.
export function stamp(template) {
  const root = byId(template).content.firstElementChild.cloneNode(true);
  const parts = [...root.querySelectorAll("[data-part]")].map((part) => [part.dataset.part, part]);
  return { root, ...Object.fromEntries(parts) };
}

export function write(parts, texts) {
  for (const [name, text] of Object.entries(texts)) {
    if (parts[name].textContent !== text) parts[name].textContent = text;
  }
}

// Only what differs is replaced, so that a selection, the focus and a click under way all survive.
export function fill(parent, children) {
  const wanted = children.map((child) => (child instanceof Node ? child : document.createTextNode(child)));
  wanted.forEach((child, at) => {
    const old = parent.childNodes[at];
    if (!old) parent.append(child);
    else if (!old.cloneNode().isEqualNode(child.cloneNode())) old.replaceWith(child);
    else if (!old.isEqualNode(child)) fill(old, [...child.childNodes]);
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

export const badge = (text, tone) => element("span", `badge ${tone}`, text);

export function setBadge(target, text, tone) {
  write({ target }, { target: text });
  target.className = `badge ${tone}`;
}

// A narrow screen shows each cell under its column's name.
export function row(heads, cells) {
  return element("tr", "", ...cells.map((content, at) => {
    const cell = element("td", "", ...[content].flat());
    cell.dataset.head = heads[at];
    return cell;
  }));
}

export function fillTable(card, heads, rows) {
  fill(card.head, [element("tr", "", ...heads.map((head) => element("th", "", head)))]);
  fill(card.list, rows.map((cells) => row(heads, cells)));
}

// A parent's children by name. Those that a drawing does not ask for are removed.
export class Children {
  #kept = new Map();
  #asked = [];

  constructor(parent) {
    this.parent = parent;
  }

  get(name, make) {
    if (!this.#kept.has(name)) this.#kept.set(name, make());
    const child = this.#kept.get(name);
    const place = this.parent.children[this.#asked.length];
    if (place !== child.root) this.parent.insertBefore(child.root, place ?? null);
    this.#asked.push(name);
    return child;
  }

  // `fit` finishes a new copy of the template.
  card(template, names, fit = () => {}) {
    return this.get(JSON.stringify([template, ...names]), () => {
      const card = stamp(template);
      fit(card);
      return card;
    });
  }

  sweep() {
    for (const [name, child] of this.#kept) {
      if (this.#asked.includes(name)) continue;
      child.destroy?.();
      child.root.remove();
      this.#kept.delete(name);
    }
    this.#asked = [];
  }
}
