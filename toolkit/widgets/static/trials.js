// The trials of one kernel: their columns, and their table.

const FIGURES = ["median_us", "registers", "spills", "shared_bytes", "occupancy", "load_bytes"];

function figure(column, value) {
  if (value == null) return "";
  if (column === "occupancy" && typeof value === "number") return `${Math.round(100 * value)}%`;
  return column === "median_us" && typeof value === "number" ? value.toFixed(value < 10 ? 2 : value < 1000 ? 1 : 0) : `${value}`;
}

// Numbers, then text, then gaps.
function ascending(a, b) {
  const rank = (value) => (value == null ? 2 : typeof value === "number" ? 0 : 1);
  return rank(a) - rank(b) || (a < b ? -1 : a > b ? 1 : 0);
}

class Trials {
  constructor(answer) {
    Object.assign(this, answer);
    this.places = new Map(this.columns.map((name, at) => [name, at]));
    this.all = [...this.rows.keys()];
    this.figures = FIGURES.filter((name) => this.values(name).some((value) => value != null));
    this.varied = this.parameters.filter((name) => this.values(name).length > 1);
    this.measure = this.figures[0]; // the time, or where nothing ran, the registers
    this.finals = new Map(this.finalists.map(([at, ...final]) => [at, final]));
  }

  get(at, column) {
    return this.rows[at][this.places.get(column)];
  }

  values(column, among = this.all) {
    return [...new Set(among.map((at) => this.get(at, column)))].sort(ascending);
  }
}

class TrialTable {
  constructor(onpick) {
    this.head = h("div", { class: "tkx-trial tkx-columns" });
    this.rows = new Rows("tkx-table", (at) => onpick(this.order[at]), this.head);
    this.node = this.rows.node;
  }

  show(trials, shown) {
    if (trials !== this.trials) this.sorting = [trials.measure ?? "status", 1];
    Object.assign(this, { trials, shown });
    const [by, direction] = this.sorting;
    const gap = (at) => trials.get(at, by) == null;
    this.order = shown.toSorted((a, b) => gap(a) - gap(b) || direction * ascending(trials.get(a, by), trials.get(b, by)));
    const failed = trials.values("status").length > 1 || !trials.measure;
    this.columns = [...trials.varied, ...trials.figures, ...(trials.variants.length > 1 ? ["variant"] : []), ...(failed ? ["status", "reason"] : [])];
    const longest = (name) => trials.values(name).reduce((most, value) => Math.max(most, figure(name, value).length), name.length + 2 * (name === by));
    this.node.style.setProperty("--columns", ["3ch", ...this.columns.map((name) => `${Math.min(longest(name), 200) + (this.side(name) ? 2.5 : 1.5)}ch`)].join(" "));
    const sort = (name) => () => {
      this.sorting = [name, name === by ? -direction : 1];
      this.show(trials, shown);
      this.head.children[1 + this.columns.indexOf(name)].focus({ preventScroll: true });
    };
    const title = (name) => button(name + (name === by ? (direction > 0 ? " ▲" : " ▼") : ""), sort(name), { class: this.side(name) });
    put(this.head, h("span"), this.columns.map(title));
    this.node.scrollTop = 0;
    this.light(this.picked);
  }

  side(name) {
    return WORD_COLUMNS.includes(name) ? "tkx-words" : null;
  }

  light(picked, follow) {
    const { trials, order } = this;
    this.picked = picked;
    this.rows.cursor = order.indexOf(picked);
    this.rows.show(order.length, (row) => {
      const at = order[row];
      const sign = at === trials.winner ? ["★", "winner"] : at === trials.default ? ["□", trials.defaultName] : ["", null];
      const cells = this.columns.map((name) => h("span", { class: this.side(name) }, figure(name, trials.get(at, name))));
      return h("div", { class: classes({ "tkx-trial": true, "tkx-lit": at === picked }) }, h("span", { title: sign[1] }, sign[0]), cells);
    });
    if (follow) this.rows.reveal(this.rows.cursor);
  }
}
