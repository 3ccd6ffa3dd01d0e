// Trials on two axes: a heat map of two parameters, or else a scatter. Colour is the time, or with none the registers.

const LETTER_PX = 7, LINE_PX = 13;
const MOST_LEVELS = 32, WORST_SHADED = 3;
const VIRIDIS = ["#fde725", "#bddf26", "#7ad151", "#44bf70", "#22a884", "#21918c", "#2a788e", "#355f8d", "#414487", "#482475"];

const extent = (values) => values.reduce(([low, high], v) => [Math.min(low, v), Math.max(high, v)], [Infinity, -Infinity]);

// A variant's name breaks after each of its rewrites.
const pieces = (text) => text.split(/(?<=\+)/);

// `at(value)` runs from 0 to 1. A parameter's values are `levels`, evenly spaced, since most double.
function scale(trials, shown, column) {
  const values = trials.values(column, FIGURES.includes(column) ? shown : trials.all); // a filter leaves the grid as it is
  const numbers = values.filter((value) => typeof value === "number");
  const axis = (at, ticks, levels) => {
    const lines = (value) => (value == null ? ["unset"] : pieces(column === "occupancy" ? figure(column, value) : `${value}`));
    const labels = ticks.map((value) => ({ at: at(value), lines: lines(value) }));
    const most = (size) => labels.reduce((largest, label) => Math.max(largest, size(label.lines)), 0);
    const width = LETTER_PX * most((all) => Math.max(...all.map((line) => line.length)));
    return { column, at, labels, levels, width, height: LINE_PX * most((all) => all.length), isText: !numbers.length };
  };
  if (!FIGURES.includes(column) && (values.length <= MOST_LEVELS || !numbers.length)) {
    const places = new Map(values.map((value, at) => [value, (at + 0.5) / values.length]));
    return axis((value) => places.get(value), values, values.length);
  }
  const [low, high] = extent(numbers);
  const log = low > 0 && high / low > 8;
  const warp = log ? Math.log : (value) => value;
  const span = warp(high) - warp(low);
  const at = (value) => (typeof value === "number" ? (span ? 0.04 + (0.92 * (warp(value) - warp(low))) / span : 0.5) : undefined);
  return axis(at, span > 0 ? ticks(low, high, log) : numbers);
}

// The labels that have `room` pixels between them, on an axis of this `length`.
function spaced(labels, length, room) {
  const kept = [];
  for (const label of labels) if (!kept.length || (label.at - kept.at(-1).at) * length >= room - 0.01) kept.push(label);
  return kept;
}

function ticks(low, high, log) {
  const decade = (value) => 10 ** Math.floor(Math.log10(value));
  const tidy = (values) => values.map((value) => Number(value.toPrecision(12))).filter((value) => value >= low && value <= high);
  if (log) {
    const decades = Array.from({ length: Math.ceil(Math.log10(high / low)) + 1 }, (_, at) => decade(low) * 10 ** at);
    return tidy(decades.flatMap((base) => (decades.length > 4 ? [base] : [base, 2 * base, 5 * base])));
  }
  const step = [1, 2, 5, 10].map((n) => n * decade((high - low) / 7)).find((size) => (high - low) / size <= 7) ?? high - low;
  return tidy(Array.from({ length: 9 }, (_, at) => (Math.ceil(low / step) + at) * step));
}

class Chart {
  constructor(onpick) {
    this.picture = svg("svg", { role: "img", "aria-label": "Trials" });
    this.legend = h("div", { class: "tkx-legend" });
    this.node = h("div", { class: "tkx-chart" }, h("div", { class: "tkx-canvas" }, this.picture), this.legend);
    this.picture.addEventListener("click", (event) => {
      const { x, y } = new DOMPoint(event.clientX, event.clientY).matrixTransform(this.picture.getScreenCTM().inverse());
      const near = this.points.filter((p) => Math.abs(p.x - x) <= (p.width ?? 28) / 2 && Math.abs(p.y - y) <= (p.height ?? 28) / 2);
      const distance = (p) => Math.hypot(p.x - x, p.y - y);
      if (near.length) onpick(near.reduce((a, b) => (distance(b) < distance(a) ? b : a)).at);
    });
    // It is drawn in the page's own pixels, so that its text is as large in a narrow window.
    new ResizeObserver(() => this.trials && this.node.clientWidth !== this.room && requestAnimationFrame(() => this.light(this.picked))).observe(this.node);
  }

  show(trials, shown, xName, yName) {
    this.value = (at) => (trials.measure ? trials.get(at, trials.measure) : null);
    this.order = shown.toSorted((a, b) => ascending(this.value(a), this.value(b)));
    Object.assign(this, { trials, xs: scale(trials, shown, xName), ys: scale(trials, shown, yName) });
  }

  // The picture grows, and scrolls, rather than cut a label.
  measure() {
    const { xs, ys } = this;
    this.room = this.node.clientWidth;
    const [left, spare] = [26 + ys.width, 4 + (xs.isText ? 0 : xs.width / 4)];
    const width = Math.max((this.room || 560) - left - spare, 200, xs.isText ? xs.labels.length * (xs.width + 6) : 0);
    const height = Math.max(260, Math.min(420, 27 * (ys.levels ?? 0)), ys.isText ? ys.labels.length * (ys.height + 4) : 0);
    this.plot = { left, width, height, bottom: 8 + height };
    this.picture.setAttribute("width", left + width + spare);
    this.picture.setAttribute("height", 8 + height + xs.height + 26);
  }

  // A spot shows its best trial. A marked trial is never taken for another: it gets a part of the cell, or a dot on top.
  place(marked) {
    const { trials, xs, ys, plot } = this;
    const spots = new Map();
    for (const at of this.order) {
      const [x, y] = [plot.left + plot.width * xs.at(trials.get(at, xs.column)), plot.bottom - plot.height * ys.at(trials.get(at, ys.column))];
      const key = `${x.toFixed(1)} ${y.toFixed(1)}`;
      if (Number.isFinite(x + y) && (!spots.has(key) || marked.includes(at))) spots.set(key, [...(spots.get(key) ?? []), { at, x, y }]);
    }
    if (!xs.levels || !ys.levels) return [...spots.values()].flat();
    const [width, whole] = [plot.width / xs.levels, plot.height / ys.levels];
    return [...spots.values()].flatMap((all) => {
      const parts = all.length > 2 && whole < 40 ? all.filter((p) => marked.includes(p.at)) : all;
      const height = whole / parts.length;
      return parts.map((p, part) => ({ ...p, y: p.y - whole / 2 + (part + 0.5) * height, width, height }));
    });
  }

  light(picked) {
    const { trials, value } = this;
    const marks = [[trials.default, "tkx-default", trials.defaultName], [trials.winner, "tkx-winner", "winner"], [picked, "tkx-picked"]];
    const marked = marks.map(([at]) => at);
    this.picked = picked;
    this.measure();
    const points = (this.points = this.place(marked));
    const tiled = this.xs.levels && this.ys.levels;
    const [best, worst] = extent(points.map((p) => value(p.at)).filter((v) => v != null));
    const most = Math.min(worst, WORST_SHADED * best);
    const shade = (at) => (value(at) == null ? -1 : Math.min(9, Math.floor((10 * Math.log(value(at) / best)) / Math.log(most / best)) || 0));
    const drawn = tiled ? points.map((p) => this.tile(p, shade(p.at))) : [points, ...marked.map((at) => points.filter((p) => p.at === at))].map((some) => this.dots(some, shade));
    const present = marks.map(([at, ...rest]) => [points.find((p) => p.at === at), ...rest]).filter(([point]) => point);
    const middle = { x: this.plot.left + this.plot.width / 2, y: this.plot.height / 2, "text-anchor": "middle" };
    put(this.picture, this.axes(tiled), drawn, present.map(([point, kind]) => this.outline(point, kind)), !points.length && svg("text", middle, "No trial to draw"));
    const ramp = h("i", { class: "tkx-ramp", style: `background:linear-gradient(90deg,${VIRIDIS})` });
    const which = trials.measure === "median_us" ? "fastest trial in the search" : `trial with the least ${trials.measure}`;
    put(
      this.legend,
      best <= most && h("span", null, figure(trials.measure, best), ramp, `${figure(trials.measure, most)}${worst > most ? "+" : ""} ${this.unit()}`),
      present.map(([{ at }, kind, name]) => name && h("span", null, h("i", { class: kind }), `${name}: ${this.result(at)}`)),
      best <= most && h("p", null, tiled ? `A cell shows its ${which}. An outline holds its own trial.` : `A dot has the colour of its ${which}, or of the ringed one.`),
    );
  }

  unit() {
    return this.trials.measure === "median_us" ? "µs" : this.trials.measure;
  }

  result(at) {
    return this.value(at) == null ? this.trials.get(at, "status") : `${figure(this.trials.measure, this.value(at))} ${this.unit()}`;
  }

  axes(tiled) {
    const { xs, ys } = this;
    const { left, width, height, bottom } = this.plot;
    const label = (x, y, anchor, lines, more) =>
      svg("text", { "text-anchor": anchor, ...more }, lines.map((line, at) => svg("tspan", { x, y: y + at * LINE_PX }, line)));
    const rule = (d) => !tiled && svg("path", { d, class: "tkx-grid" });
    const across = ({ at, lines }, x = left + at * width) => [rule(`M${x} ${bottom}v${-height}`), label(x, bottom + 15, "middle", lines)];
    const up = ({ at, lines }, y = bottom - at * height) => [rule(`M${left} ${y}h${width}`), label(left - 6, y + 4 - ((lines.length - 1) * LINE_PX) / 2, "end", lines)];
    const middle = bottom - height / 2;
    return [
      spaced(xs.labels, width, xs.width + 6).map((each) => across(each)),
      spaced(ys.labels, height, ys.height).map((each) => up(each)),
      label(left + width / 2, bottom + xs.height + 20, "middle", [xs.column], { class: "tkx-axis" }),
      label(12, middle, "middle", [ys.column], { class: "tkx-axis", transform: `rotate(-90 12 ${middle})` }),
    ];
  }

  tile({ at, x, y, width, height }, shade) {
    const { trials } = this;
    const value = this.value(at);
    const box = svg("rect", { x: x - width / 2 + 0.5, y: y - height / 2 + 0.5, width: width - 1, height: height - 1, fill: VIRIDIS[shade] ?? "#8883" });
    const rough = () => (value >= 999.5 ? `${(value / 1000).toFixed(value < 9950 ? 1 : 0)}k` : value.toFixed(value < 10 ? 1 : 0));
    const forms = value == null ? [trials.get(at, "status"), "×"] : [figure(trials.measure, value), rough()];
    const text = height >= 11 && forms.find((form, shorter) => form.length * 5.6 <= width - (shorter ? 0 : 10));
    const settings = [...trials.varied, ...(trials.variants.length > 1 ? ["variant"] : [])].map((name) => `${name}=${trials.get(at, name) ?? "unset"}`);
    const style = `font-size:10px;${shade < 0 ? "" : `fill:${shade < 5 ? "#000" : "#fff"}`}`;
    const title = svg("title", null, `${this.result(at)}: ${settings.join(" ")}`);
    return svg("g", { class: "tkx-tile" }, title, box, text && svg("text", { x, y: y + 3.5, "text-anchor": "middle", style }, text));
  }

  // One path a colour, which keeps ten thousand points quick.
  dots(points, shade) {
    const paths = Array.from({ length: VIRIDIS.length + 1 }, () => []);
    for (const p of points) paths[shade(p.at) + 1].push(`M${p.x.toFixed(1)} ${p.y.toFixed(1)}h0`);
    const size = points.length > 2000 ? 3.5 : 7;
    const draw = (d, stroke, width) => d.length > 0 && svg("path", { d: d.join(""), stroke, "stroke-width": width, class: "tkx-dots" });
    return [draw(paths.flat(), "#888", size + 1.5), draw(paths[0], "#999", size), VIRIDIS.map((colour, at) => draw(paths[at + 1], colour, size)).reverse()];
  }

  outline({ x, y, ...cell }, kind) {
    const [width, height] = [cell.width ?? 14, cell.height ?? 14].map((size) => size + (kind === "tkx-picked" ? 3 : 0));
    return svg("rect", { x: x - width / 2, y: y - height / 2, width, height, rx: cell.width ? 1 : 9, class: kind });
  }
}
