// Elements and controls. Text enters the page only as text nodes and attribute values, never as markup.

const ROW_PX = 18;

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) node.setAttribute(name, value === true ? "" : value);
  }
  return put(node, children);
}

function put(node, ...children) {
  node.replaceChildren(...children.flat(Infinity).filter((child) => child || child === 0));
  return node;
}

const h = (name, attributes, ...children) => fill(document.createElement(name), attributes, children);
const svg = (name, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", name), attributes, children);
const classes = (flags) => Object.keys(flags).filter((name) => flags[name]).join(" ");
const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
const button = (text, onclick, attributes) => h("button", { type: "button", onclick, ...attributes }, text);
const field = (name, control) => h("label", { class: "tkx-field" }, h("span", null, name), control);

// `options` are [value, text] pairs. Values keep their types.
function choice(name, options, chosen, onchoose) {
  const menu = h(
    "select",
    { "aria-label": name, onchange: () => onchoose(options[menu.selectedIndex][0]) },
    options.map(([value, text]) => h("option", { selected: value === chosen }, text)),
  );
  return field(name, menu);
}

// JupyterLab cancels the Enter key, so a field never hears of it as a change.
const onEnter = (act) => (event) => {
  if (event.key !== "Enter") return;
  event.preventDefault();
  event.stopPropagation();
  act(event);
};

function tabs(options, chosen, onchoose) {
  const tab = ([value, text]) => button(text, () => onchoose(value), { role: "tab", "aria-selected": `${value === chosen}` });
  return h("div", { class: "tkx-tabs", role: "tablist" }, options.map(tab));
}

// A menu of kernels, each {place, name, label}, with a box that narrows it when they are many.
function kernelChoice(kernels, chosen, onchoose) {
  const holder = h("span", { class: "tkx-grow" });
  const tally = h("div", { class: "tkx-quiet tkx-narrowed" });
  const narrow = (text) => {
    const fits = (k) => `${k.name} ${k.label}`.toLowerCase().includes(text.trim().toLowerCase());
    const options = kernels.filter((k) => k.place === chosen || fits(k)).map((k) => [k.place, k.label]);
    put(tally, text && `${kernels.filter(fits).length} of ${kernels.length} match`);
    put(holder, choice("Kernel", chosen < 0 ? [[chosen, "none"], ...options] : options, chosen, onchoose));
  };
  narrow("");
  const attributes = { type: "search", placeholder: "narrow the list", "aria-label": "Narrow the kernels" };
  return [holder, kernels.length > 12 && h("input", { ...attributes, oninput: (event) => narrow(event.target.value) }), tally];
}

function copyButton(name, text) {
  const control = button(name, async () => {
    control.textContent = (await copy(text(), control)) ? "Copied" : "The browser refused";
    setTimeout(() => (control.textContent = name), 1500);
  });
  return control;
}

async function copy(text, beside) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // A page that came over plain http has no clipboard API.
    const area = h("textarea", null, text);
    beside.after(area);
    area.select();
    const done = document.execCommand("copy");
    area.remove();
    return done;
  }
}

// Rows of one height, of which only those in sight exist. `onpick(at)` hears clicks and the arrow keys.
class Rows {
  constructor(kind, onpick, head) {
    this.size = 0;
    this.cursor = -1;
    this.body = h("div", { class: "tkx-body" });
    this.node = h("div", { class: `tkx-rows ${kind}`, tabindex: 0, onscroll: () => this.paint() }, head, this.body);
    this.body.addEventListener("click", (event) => {
      const row = event.target.closest("[data-row]");
      if (row && getSelection().isCollapsed) onpick((this.cursor = Number(row.dataset.row)));
    });
    this.node.addEventListener("keydown", (event) => {
      const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
      if (!step || !this.size) return;
      event.preventDefault();
      this.cursor = Math.max(0, Math.min(this.size - 1, this.cursor + step));
      this.reveal(this.cursor);
      onpick(this.cursor);
    });
    new ResizeObserver(() => {
      if (this.wanted != null) this.reveal(this.wanted);
      this.paint();
    }).observe(this.node);
  }

  show(size, draw) {
    Object.assign(this, { size, draw });
    this.paint(true);
  }

  paint(always) {
    const first = Math.min(this.size, Math.max(0, 20 * Math.floor(this.node.scrollTop / ROW_PX / 20) - 20));
    const last = Math.min(this.size, first + 60 + Math.ceil(this.node.clientHeight / ROW_PX));
    if (!always && first === this.first && last === this.last) return;
    Object.assign(this, { first, last });
    const rows = Array.from({ length: last - first }, (_, at) => this.draw(first + at));
    rows.forEach((row, at) => (row.dataset.row = first + at));
    this.body.style.cssText = `height:${this.size * ROW_PX}px;padding-top:${first * ROW_PX}px`;
    put(this.body, rows);
  }

  reveal(at, spare = 0) {
    const room = this.node.clientHeight - this.body.offsetTop;
    this.wanted = room > 0 ? null : at; // not laid out yet
    const offset = at * ROW_PX - this.node.scrollTop;
    if (at >= 0 && (offset < 0 || offset + (1 + spare) * ROW_PX > room)) this.node.scrollTop = (at - Math.floor(room / ROW_PX / 3)) * ROW_PX;
  }
}
