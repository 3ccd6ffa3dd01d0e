// The explorer of a tuning.

class TuningExplorer {
  constructor(shell) {
    this.shell = shell;
    const pick = (trial) => shell.go({ trial });
    this.chart = new Chart(pick);
    this.table = new TrialTable(pick);
    this.panes = [new Listing("left"), new Listing("right")];
    for (const [at, { rows }] of this.panes.entries()) {
      rows.node.addEventListener("scroll", () => (this.panes[1 - at].rows.node.scrollTop = rows.node.scrollTop));
    }
    this.filter = h("input", {
      type: "search", placeholder: "registers<64 spills=0 num_warps=4,8", "aria-label": "Filter", spellcheck: "false",
      oninput: () => shell.go({ filter: this.filter.value }),
    });
    this.parts = Object.fromEntries(["menus", "axes", "tally", "problem", "versus", "stage", "winner"].map((name) => [name, h("div", { class: `tkx-${name}` })]));
    const { menus, axes, tally, problem, versus, stage, winner } = this.parts;
    this.node = h(
      "div",
      null,
      menus,
      h("div", { class: "tkx-menus" }, axes, h("span", { class: "tkx-grow tkx-filter" }, field("Filter", this.filter), tally)),
      problem,
      h("div", { class: "tkx-overview" }, this.chart.node, versus),
      this.table.node,
      stage,
      h("div", { class: "tkx-panes tkx-short" }, this.panes.map((pane) => pane.node)),
      winner,
    );
  }

  async draw(ask) {
    const { shell } = this;
    const { view } = shell;
    const overview = await ask("overview");
    const answer = await ask(`kernel/${view.kernel}`);
    if (answer !== this.answer) this.drawKernel(overview, answer);
    const { trials } = this;
    if (this.filter.value !== (view.filter ?? "")) this.filter.value = view.filter ?? "";
    const selection = JSON.stringify([view.kernel, view.variant, view.x, view.y, view.filter]);
    if (selection !== this.selection) this.drawTrials(view);
    this.selection = selection;
    const picked = view.trial ?? (trials.default >= 0 ? trials.default : trials.reference);
    this.chart.light(picked);
    this.table.light(picked, view.trial != null);
    put(this.parts.versus, this.versus(picked));
    await this.drawCode(ask, picked, shell.live && trials.assembly ? (view.stage ?? "source") : "source");
  }

  drawKernel(overview, answer) {
    const trials = new Trials(answer);
    Object.assign(this, { answer, trials });
    this.shell.head(overview.title, trials.origin);
    this.shell.note(trials.notes.join(" ").trim());
    const kernels = overview.kernels.map((kernel, place) => ({ ...kernel, place }));
    const fresh = { variant: null, x: null, y: null, trial: null };
    put(this.parts.menus, kernelChoice(kernels, this.shell.view.kernel, (kernel) => this.shell.go({ kernel, ...fresh })));
    const code = trials.winnerCode;
    put(this.parts.winner, code && [h("pre", null, code.split("\n").map((line) => [coloured(line, "python"), "\n"])), copyButton("Copy the winner", () => code)]);
  }

  drawTrials(view) {
    const { trials, shell } = this;
    let shown = trials.all;
    let problem = null;
    try {
      shown = matching(trials, view.filter ?? "");
    } catch (error) {
      if (!(error instanceof Refusal)) throw error;
      problem = `Not filtered: ${error.message}`;
    }
    if (view.variant != null) shown = shown.filter((at) => trials.get(at, "variant") === view.variant);
    const richest = trials.varied.toSorted((a, b) => trials.values(b).length - trials.values(a).length);
    const names = [...new Set([...richest, ...trials.figures, "variant", "status"])];
    const x = view.x ?? names[0];
    const y = view.y ?? names.find((name) => name !== x);
    const options = names.map((name) => [name, name]);
    const variants = [[null, "all"], ...trials.variants.map((name) => [name, name])];
    put(
      this.parts.axes,
      trials.variants.length > 1 && choice("Variant", variants, view.variant ?? null, (variant) => shell.go({ variant })),
      choice("Across", options, x, (name) => shell.go({ x: name, y: name === y ? x : y })),
      choice("Up", options, y, (name) => shell.go({ y: name, x: name === x ? y : x })),
    );
    const tally = `${shown.length.toLocaleString("en")} of ${count(trials.all.length, "trial")}`;
    put(this.parts.tally, h("span", { class: "tkx-quiet" }, shown.length ? tally : `${tally}: none matches`));
    put(this.parts.problem, problem && h("div", { class: "tkx-error", role: "status" }, problem));
    this.filter.setAttribute("aria-invalid", `${Boolean(problem)}`);
    this.chart.show(trials, shown, x, y);
    this.table.show(trials, shown);
  }

  // A default that won is the default on the left, and the winner on the right.
  role(at, side) {
    const { trials } = this;
    if (at === trials.default && (at !== trials.winner || !side)) return trials.defaultName;
    return at === trials.winner ? "winner" : `trial ${at}`;
  }

  // A time from the search is set against one from the search, and one from the final round against its like.
  versus(picked) {
    const { trials } = this;
    const pair = [picked, trials.reference];
    const row = (name, [ours, theirs]) =>
      h("tr", { class: classes({ "tkx-differs": ours !== theirs }), "data-fact": name }, h("th", null, name), [ours, theirs].map((text) => h("td", null, pieces(text).map((piece) => [piece, h("wbr")]))));
    const column = (name, label = name) => row(label, pair.map((at) => figure(name, trials.get(at, name))));
    const final = (at) => (trials.finals.has(at) ? figure("median_us", trials.finals.get(at)[0]) : "");
    const labels = { median_us: "µs in the search", occupancy: "occupancy (calculated)" };
    const body = [
      trials.variants.length > 1 && column("variant"),
      trials.parameters.filter((name) => pair.some((at) => trials.get(at, name) != null)).map((name) => column(name)),
      trials.figures.map((name) => [column(name, labels[name]), name === "median_us" && final(picked) && row("µs in the final round", pair.map(final))]),
    ];
    const head = h("tr", null, h("th"), pair.map((at, side) => h("th", null, this.role(at, side))));
    return [h("p", { class: "tkx-verdict" }, this.verdict(picked)), h("table", null, h("thead", null, head), h("tbody", null, body))];
  }

  verdict(picked) {
    const { trials } = this;
    const [status, reason] = ["status", "reason"].map((name) => trials.get(picked, name));
    if (status === "compiled") return `Compiled, and never run.${picked === trials.reference ? " Click another config to compare." : ""}`;
    if (status !== "ok") return `${status}${reason && `: ${reason}`}`;
    if (picked === trials.winner) return picked === trials.default ? "The tuning keeps this config." : "This is the winner.";
    if (trials.winner < 0) return "Nothing won.";
    const final = trials.finals.get(picked);
    if (final?.[2]) return "Ties with the winner in the final round.";
    const time = (at) => (final ? trials.finals.get(at)[0] : trials.get(at, "median_us"));
    return `Takes ${(time(picked) / time(trials.winner)).toFixed(2)}x the winner's time in the ${final ? "final round" : "search"}.`;
  }

  async drawCode(ask, picked, stage) {
    const { trials, shell } = this;
    const pair = [picked, trials.reference];
    const stages = [["source", "Triton"], ...(shell.live && trials.assembly ? [["ptx", "PTX"], ["sass", "SASS"]] : [])];
    const counts = h("span", { class: "tkx-quiet" });
    put(this.parts.stage, stages.length > 1 && [tabs(stages, stage, (s) => shell.go({ stage: s })), counts]);
    const variant = trials.variants.indexOf(trials.get(picked, "variant"));
    const code = await ask(`${stage}/${shell.view.kernel}/${stage === "source" ? variant : picked}`, true);
    put(counts, code.counts?.slice(0, 4).map(([name, ours, theirs]) => `${name}: ${ours} vs ${theirs}`).join(" · "));
    const setting = (name) => {
      const lines = pair.map((at) => [null, trials.get(at, name) == null ? "" : `${name} = ${trials.get(at, name)}`]);
      return [...lines, lines[0][1] !== lines[1][1]];
    };
    const remark = [null, code.note ? `# ${code.note}` : ""];
    const settings = stage === "source" ? [...trials.parameters.map(setting).filter(([a, b]) => a[1] || b[1]), [remark, remark, false]] : [];
    const rows = [...settings, ...(code.rows ?? [])];
    const fresh = code !== this.code;
    if (!fresh && picked === this.picked) return;
    Object.assign(this, { code, picked });
    if (fresh) this.panes[0].rows.node.scrollTop = 0;
    for (const [side, pane] of this.panes.entries()) {
      put(pane.heading, h("b", null, this.role(pair[side], side)));
      if (code.error) pane.explain(code.error);
      else pane.show(rows.map((row) => row[side]), stage === "source" ? "python" : stage, code.copies?.[side]);
      pane.light((_, at) => (!code.error && rows[at][2] ? `tkx-lit ${side ? "tkx-added" : "tkx-removed"}` : ""), fresh && stage !== "source");
    }
  }
}
