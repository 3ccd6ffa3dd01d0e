// The picture of a graph: a box for each launch and extern call, in the order that they run, with the ops in it.

const KERNEL_PX = 220, CALL_PX = 92, GAP_PX = 24, ARCS_PX = 40, MOST_OPS = 9;

class Fusion {
  constructor(onpick) {
    this.onpick = onpick;
    this.node = h("div", { class: "tkx-fusion" });
    new ResizeObserver(() => this.follow()).observe(this.node);
  }

  show(boxes, kernels) {
    if (boxes === this.boxes) return;
    this.boxes = boxes;
    let right = 0;
    this.spans = boxes.map((box) => [right, (right += (box.call ? Math.min(KERNEL_PX, Math.max(CALL_PX, 24 + 6.5 * box.call.length)) : KERNEL_PX) + GAP_PX) - GAP_PX]);
    this.chips = [];
    this.cards = boxes.map((box, at) => this.card(box, kernels[box.kernel], this.spans[at]));
    this.node.classList.toggle("tkx-straight", boxes.every((box, to) => box.after.every((from) => from === to - 1)));
    this.arrows = boxes.flatMap((box, to) => box.after.map((from) => ({ from, to, node: this.arrow(from, to) })));
    const lines = svg("svg", { width: right, height: ARCS_PX + 30, "aria-hidden": "true" }, this.arrows.map((a) => a.node));
    put(this.node, lines, h("div", { class: "tkx-boxes", style: `gap:${GAP_PX}px;padding-top:${ARCS_PX}px` }, this.cards));
  }

  card(box, kernel, [left, right]) {
    const pick = (nodes) => (event) => {
      event.stopPropagation();
      this.onpick(box.kernel, nodes);
    };
    const ops = kernel ? box.ops : [[box.call, box.ops.flatMap(([, nodes]) => nodes)]];
    const chips = ops.map(([op, nodes]) => {
      const chip = button(op, pick(nodes), { class: "tkx-op", title: `${op}: ${nodes.join(", ")}` });
      this.chips.push([chip, nodes]);
      return chip;
    });
    const unfold = button(`+${chips.length - MOST_OPS + 1}`, (event) => {
      event.stopPropagation();
      put(list, chips);
    }, { class: "tkx-op" });
    const list = h("div", null, chips.length > MOST_OPS ? [chips.slice(0, MOST_OPS - 1), unfold] : chips);
    const attributes = {
      class: `tkx-box ${kernel ? "tkx-kernel" : "tkx-extern"}`,
      style: `width:${right - left}px`,
      title: kernel?.name ?? box.call,
      onclick: pick(kernel ? [] : ops[0][1]),
    };
    const title = kernel ? [h("b", null, `#${box.kernel} ${kernel.kind}`), h("span", null, kernel.moves)] : "extern call";
    return h("div", attributes, h("header", null, title), list);
  }

  // Neighbours are joined by a straight arrow, and others by an arc over the boxes between.
  arrow(from, to) {
    const [start, end] = [this.spans[from][1], this.spans[to][0]];
    if (to === from + 1) return svg("path", { d: `M${start} ${ARCS_PX + 13}H${end - 1}m-5 -4l5 4l-5 4` });
    const top = ARCS_PX - Math.min(50, 16 + 9 * Math.log2(Math.abs(to - from)));
    const [a, b] = [start - 18, end + 18];
    return svg("path", { d: `M${a} ${ARCS_PX}C${a} ${top} ${b} ${top} ${b} ${ARCS_PX - 1}m-7 -3l7 3l1 -7`, class: "tkx-arc" });
  }

  light(kernel, nodes) {
    const chosen = (at) => this.boxes[at].kernel === kernel;
    this.cards.forEach((card, at) => card.classList.toggle("tkx-chosen", chosen(at)));
    for (const { from, to, node } of this.arrows) node.classList.toggle("tkx-chosen", chosen(from) || chosen(to));
    for (const [chip, own] of this.chips) chip.classList.toggle("tkx-lit", own.some((node) => nodes.has(node)));
    const lit = (at) => this.boxes[at].ops.some(([, own]) => own.some((node) => nodes.has(node)));
    const places = [...this.boxes.keys()];
    const candidates = [places.filter((at) => chosen(at) && lit(at)), places.filter(lit), places.filter(chosen)];
    this.wanted = (candidates.find((some) => some.length) ?? []).map((at) => this.spans[at]);
    this.follow();
  }

  follow() {
    const { scrollLeft, clientWidth } = this.node;
    if (!this.wanted?.length || this.wanted.some(([left, right]) => left >= scrollLeft && right <= scrollLeft + clientWidth)) return;
    this.node.scrollLeft = (this.wanted[0][0] + this.wanted[0][1] - clientWidth) / 2;
  }
}
