// The explorer of a compilation. A pick is a line of the kernel's source, or some nodes of the graph.

const GRAPH_STAGES = ["python", "fx", "ir", "wrapper"];
const STAGE_NAMES = {
  python: "Python", fx: "FX", ir: "Loops", wrapper: "Wrapper", source: "Triton",
  ttir: "TTIR", ttgir: "TTGIR", llir: "LLVM", ptx: "PTX", sass: "SASS", amdgcn: "AMDGCN",
};
const NO_KERNEL = { facts: [], config: {}, stages: [], nodes: [], lineNodes: [], findings: [] };
const NO_GRAPH = { nodes: [], boxes: [] };
const NO_PICK = { line: null, nodes: [] };

class CompilationExplorer {
  constructor(shell) {
    this.shell = shell;
    this.pick = NO_PICK;
    this.panes = { left: this.pane("left"), right: this.pane("right") };
    this.fusion = new Fusion((kernel, nodes) => this.go({ kernel: kernel ?? shell.view.kernel }, { line: null, nodes }));
    this.parts = Object.fromEntries(
      ["menus", "facts", "config", "findings", "others", "trail"].map((name) => [name, h("div", { class: `tkx-${name}` })]),
    );
    const { menus, facts, config, findings, others, trail } = this.parts;
    const panes = h("div", { class: "tkx-panes" }, this.panes.left.node, this.panes.right.node);
    this.node = h("div", null, menus, this.fusion.node, h("div", { class: "tkx-bar" }, facts, config), findings, others, panes, trail);
  }

  pane(side) {
    return new Listing(side, ([, , link]) => {
      if (Array.isArray(link)) return this.pickNodes(link, side);
      this.pick = link ? { line: link, nodes: [] } : NO_PICK;
      this.light(side);
    });
  }

  // Nodes that another kernel holds lead to that kernel.
  pickNodes(nodes, side) {
    const wanted = new Set(nodes);
    const holds = (box) => box.kernel != null && box.ops.some(([, own]) => own.some((node) => wanted.has(node)));
    const here = this.kernel.nodes.some((node) => wanted.has(node));
    const kernel = (here ? null : this.graph.boxes.find(holds)?.kernel) ?? this.shell.view.kernel;
    return this.go({ kernel }, { line: null, nodes }, side);
  }

  go(change, pick = NO_PICK, side = null) {
    this.pick = pick;
    this.clicked = side;
    return this.shell.go(change);
  }

  async draw(ask) {
    const { view } = this.shell;
    const overview = await ask("overview");
    const place = overview.kernels[view.kernel]?.graph ?? view.graph ?? (overview.graphs.length ? 0 : -1);
    const graph = place < 0 ? NO_GRAPH : await ask(`graph/${place}`);
    const kernel = view.kernel < 0 ? NO_KERNEL : await ask(`kernel/${view.kernel}`);
    if (overview !== this.overview) {
      if (overview.target !== this.overview?.target) this.pick = NO_PICK;
      this.drawOverview(overview);
    }
    const moved = kernel !== this.kernel || graph !== this.graph;
    Object.assign(this, { overview, graph, kernel, place });
    if (moved) this.drawKernel();
    const available = [...(place < 0 ? [] : GRAPH_STAGES), ...kernel.stages];
    const name = (stage) => (stage === "source" && kernel.language === "cpp" ? "C++" : STAGE_NAMES[stage]);
    const first = graph.nodes.some((node) => node[2]) ? "python" : "wrapper"; // an output_code.py has no Python
    for (const [side, usual, spare] of [["left", first, available[0]], ["right", "source", available.at(-1)]]) {
      const stage = available.includes(view[side] ?? usual) ? (view[side] ?? usual) : spare;
      const pane = this.panes[side];
      put(pane.heading, tabs(available.map((s) => [s, name(s)]), stage, (s) => this.go({ [side]: s }, this.pick)));
      const ofGraph = GRAPH_STAGES.includes(stage);
      const lines = stage ? await ask(ofGraph ? `graph/${place}/${stage}` : `kernel/${view.kernel}/${stage}`, true) : [];
      const fresh = lines !== pane.lines;
      if (lines.error) pane.explain(lines.error);
      else if (stage && !lines.length) pane.explain("This result does not hold this stage.");
      else pane.show(lines, ofGraph ? "python" : stage === "source" ? kernel.language : stage);
      if (fresh) pane.rows.node.scrollTo(0, 0);
      if (fresh || (moved && side !== this.clicked)) pane.rows.reveal(pane.lines.findIndex(([, , link]) => this.owns(link)));
    }
    this.light(this.clicked);
    this.clicked = null;
  }

  drawOverview(overview) {
    const { shell } = this;
    const retarget = (key) => shell.act("retarget", key, "Compiling for the new GPU");
    const target = [choice("Target", overview.targets, overview.target, retarget), h("div", { class: "tkx-quiet" }, overview.rerun)];
    shell.head(overview.title, overview.totals, shell.live && overview.targets.length > 0 && h("div", { class: "tkx-live tkx-target" }, target));
    shell.notify(overview.notices);
    shell.note(overview.note);
    const rest = h("div", { class: "tkx-list" });
    const list = h("details", { ontoggle: () => put(rest, overview.findings.map((f) => this.finding(f, true))) },
      h("summary", null, `${count(overview.findings.length, "finding")} in the whole program`), rest);
    const complete = () => shell.act("complete", null, "Compiling every kernel");
    const waiting = shell.live && overview.uncompiled > 0;
    this.everyFinding = overview.findings.length > 0 && list;
    this.completer = waiting && needsPython(button(`Compile all ${overview.kernels.length} kernels for their findings`, complete));
  }

  drawKernel() {
    const { overview, kernel, shell, parts } = this;
    const all = overview.kernels.map((k, place) => ({ ...k, place, label: `#${place} ${k.short} · ${k.moves}` }));
    const graphs = overview.graphs.map((name, at) => [at, name]);
    if (all.some((k) => k.graph < 0)) graphs.push([-1, "outside any graph"]);
    const own = all.filter((k) => k.graph === this.place);
    put(
      parts.menus,
      graphs.length > 0 && choice("Graph", graphs, this.place, (graph) => this.go({ graph, kernel: all.find((k) => k.graph === graph)?.place ?? -1 })),
      own.length ? kernelChoice(own, shell.view.kernel, (place) => this.go({ kernel: place })) : "No kernel was generated.",
    );
    this.ownNodes = new Set(kernel.nodes);
    this.origins = new Map(this.graph.nodes.map(([node, ...facts]) => [node, facts]));
    this.fusion.show(this.graph.boxes, overview.kernels);
    const fact = ([name, now, before]) =>
      h("div", { "data-fact": name }, h("b", null, now), now !== before && h("s", { title: "with the original config" }, before), h("span", null, name));
    put(parts.facts, kernel.facts.map(fact));
    put(parts.config, this.configFields(), kernel.script && copyButton("Copy as a script", () => kernel.script));
    put(parts.findings, kernel.failure && h("pre", { class: "tkx-error" }, kernel.failure), kernel.findings.map((f) => this.finding(f)));
    put(parts.others, overview.findings.some((f) => f.kernel !== shell.view.kernel || f.kernel < 0) && this.everyFinding, this.completer);
  }

  configFields() {
    const { config, original, candidates, configurable, basis } = this.kernel;
    if (!Object.keys(config).length) return null;
    const text = (settings) => Object.entries(settings).map(([name, value]) => `${name}=${value}`).join(" ");
    if (!configurable || !this.shell.live) return h("div", null, h("code", null, text(config)), h("div", { class: "tkx-quiet" }, basis));
    const apply = (settings) => this.shell.act("configure", settings, "Compiling the new config");
    const inputs = Object.entries(config).map(([name, value]) => h("input", { value, name, size: 5, spellcheck: "false", onchange: typed, onkeydown: onEnter(typed) }));
    function typed() {
      apply(Object.fromEntries(inputs.map((input) => [input.name, input.value])));
    }
    const known = new Map([original, ...candidates, config].map((settings) => [text(settings), settings]));
    const options = [...known.keys()].map((key) => [key, key === text(original) ? `${key} (original)` : key]);
    const menu = choice("Config", options, text(config), (key) => apply(known.get(key)));
    menu.title = basis;
    return [...inputs.map((input) => field(input.name, input)), ...(known.size > 1 ? [menu] : [])].map(needsPython);
  }

  finding(found, withKernel) {
    const jump = async () => {
      const { left = "python", right = "source" } = this.shell.view;
      const graph = found.graph < 0 ? this.place : found.graph;
      const kernel = found.kernel >= 0 ? found.kernel : graph === this.place ? this.shell.view.kernel : this.overview.kernels.findIndex((k) => k.graph === graph);
      if (found.line) {
        const shown = [left, right].includes("source") ? {} : { [GRAPH_STAGES.includes(right) ? "right" : "left"]: "source" };
        return this.go({ kernel, ...shown }, { line: found.line, nodes: [] });
      }
      await this.go({ kernel, graph, ...(found.place && right !== "python" && { left: "python" }) });
      this.lightLine(found.place);
    };
    const where = withKernel && found.kernel >= 0 ? `#${found.kernel} ` : "";
    const aside = !found.line && found.place && !found.cause.includes(found.place) && h("code", null, found.place);
    return button([h("b", null, where + found.code), ` ${found.cause} `, h("i", null, `Try: ${found.advice}`), aside], jump, { class: "tkx-finding" });
  }

  nodesAt(place) {
    return this.graph.nodes.filter((node) => place && node[2] === place).map(([name]) => name);
  }

  lightLine(place) {
    this.pick = { line: null, nodes: this.nodesAt(place) };
    this.light();
  }

  // Of the lines that a fused kernel is from, this one comes into sight.
  revealLine(place) {
    const nodes = new Set(this.nodesAt(place).filter((node) => this.ownNodes.has(node)));
    for (const { rows, lines } of Object.values(this.panes)) {
      const at = lines.findIndex(([, , link]) => Array.isArray(link) && link.some((node) => nodes.has(node)));
      if (at >= 0) rows.reveal(at, 3);
    }
  }

  owns(link) {
    return Array.isArray(link) ? link.some((node) => this.ownNodes.has(node)) : Boolean(link);
  }

  light(clicked) {
    const { line } = this.pick;
    const nodesOf = (at) => this.kernel.lineNodes[at - 1] ?? [];
    const nodes = new Set(line ? nodesOf(line) : this.pick.nodes);
    const isLit = (link) => {
      if (Array.isArray(link)) return link.some((node) => nodes.has(node));
      return Boolean(link) && (line ? link === line : nodesOf(link).some((node) => nodes.has(node)));
    };
    const mark = ([, , link]) =>
      classes({ "tkx-lit": isLit(link), "tkx-linked": link, "tkx-elsewhere": Array.isArray(link) && this.ownNodes.size && !this.owns(link) });
    for (const [side, pane] of Object.entries(this.panes)) pane.light(mark, side !== clicked, Boolean(line || nodes.size));
    this.fusion.light(this.shell.view.kernel, nodes);
    put(this.parts.trail, this.trail(line, nodes));
  }

  // The pick in words, from the user's Python down.
  trail(line, nodes) {
    if (!line && !nodes.size) return h("span", { class: "tkx-quiet" }, "Click a line, an op or a finding to light up its counterparts.");
    const origins = [...nodes].map((node) => this.origins.get(node)).filter(Boolean);
    const some = (column) => {
      const all = [...new Set(origins.map((origin) => origin[column]).filter(Boolean))];
      return all.slice(0, 4).join(", ") + (all.length > 4 ? ` and ${all.length - 4} more` : "");
    };
    const steps = [some(1), some(0), line ? `line ${line} of the kernel` : some(2)].filter(Boolean);
    const remark = (text) => h("span", { class: "tkx-quiet" }, text);
    const traced = this.kernel.lineNodes.some((own) => own.length);
    return [
      this.graph.backward && some(1) && remark("The backward pass of "),
      steps.map((step, at) => [at > 0 && " → ", h("code", null, step)]),
      line && !nodes.size && remark(traced ? " belongs to no single op." : " has no op on record, like the rest of this kernel."),
    ];
  }
}
