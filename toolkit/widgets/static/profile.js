// The explorer of a profile: its modules, the launches of one of them, and the code of one launch.

class ProfileExplorer {
  constructor(shell) {
    this.shell = shell;
    this.code = new CompilationExplorer(shell);
    [this.tally, this.findings, this.facts] = ["quiet", "findings", "launch"].map((name) => h("div", { class: `tkx-${name}` }));
    this.modules = this.table("modules", (module) => this.open(module, 0));
    this.launches = this.table("launches", (row) => this.open(this.module, row));
    const tables = h("div", { class: "tkx-profile-tables" }, this.modules.node, this.launches.node);
    this.node = h("div", null, this.tally, this.findings, tables, this.facts, this.code.node);
  }

  table(name, onpick) {
    const head = h("div", { class: "tkx-trial tkx-columns" });
    return Object.assign(new Rows(`tkx-table tkx-${name}`, onpick, head), { head });
  }

  fill(table, title, rows, chosen) {
    const cells = (name, figures, full) => [figures.map((text) => h("span", null, text)), h("span", { class: "tkx-words", title: full }, name)];
    const titles = [this.profile.unit, "floor", "lost", "launches"];
    const width = (heading, text, gap = 1.5) => `${rows.reduce((most, row) => Math.max(most, text(row).length), heading.length) + gap}ch`;
    const widths = [...titles.map((heading, at) => width(heading, (row) => row.figures[at])), width(title, (row) => row.short, 3)];
    table.node.style.setProperty("--columns", widths.join(" "));
    put(table.head, cells(title, titles));
    table.cursor = chosen;
    table.show(rows.length, (at) => h("div", { class: classes({ "tkx-trial": true, "tkx-lit": at === chosen }) }, cells(rows[at].short, rows[at].figures, rows[at].name)));
    table.reveal(chosen);
  }

  open(module, row) {
    const { kernel, graph } = this.profile.modules[module].rows[row];
    Object.assign(this, { opened: true, wantsLine: kernel < 0 });
    return this.code.go({ module, row, kernel, graph: graph < 0 ? undefined : graph });
  }

  // A finding leads to its kernel or library call, or else to the row with most lost time at its line.
  finding(found) {
    const rows = this.profile.modules[0].rows;
    const atLine = (row) => found.place && row.place === found.place;
    const exact = (row) => (found.kernel ? row.name === found.kernel && row.graph === found.graph : atLine(row) && row.kernel < 0);
    const row = rows.findIndex(rows.some(exact) ? exact : atLine);
    const words = [h("b", null, found.code), found.stake && ` (${found.stake})`, ` ${found.cause} `, h("i", null, `Try: ${found.advice}`)];
    return button([words, found.place && h("code", null, found.place)], () => row >= 0 && this.open(0, row), { class: "tkx-finding" });
  }

  // The explorer below can move to another kernel, and the rows then follow it.
  chosen() {
    const { module = 0, row, kernel, graph } = this.shell.view;
    const fits = (each) => each?.kernel === kernel && (kernel >= 0 || each.graph === (graph ?? -1));
    const { modules } = this.profile;
    if (fits(modules[module].rows[row])) return [module, row];
    const within = modules[module].rows.some(fits) ? module : 0;
    return [within, modules[within].rows.findIndex(fits)];
  }

  async draw(ask) {
    const profile = await ask("profile");
    const fresh = profile !== this.profile;
    this.profile = profile;
    if (fresh) put(this.findings, profile.findings.map((found) => this.finding(found)));
    // Their box scrolls, and may end just where a finding does.
    put(this.tally, profile.findings.length > 2 && `${profile.findings.length} findings, largest first:`);
    const [module, at] = this.chosen();
    const { rows } = profile.modules[(this.module = module)];
    const row = rows[at];
    this.fill(this.modules, "module", profile.modules, module);
    this.fill(this.launches, "launch", rows, at);
    put(this.facts, row && [row.place && h("code", null, row.place), h("div", { class: "tkx-quiet" }, row.facts.join(" · "))]);
    this.code.node.hidden = row?.graph < 0 && row.kernel < 0;
    await this.code.draw(ask);
    if (this.wantsLine && row?.place) this.code.lightLine(row.place);
    else if ((fresh || this.opened) && row?.place) this.code.revealLine(row.place);
    this.wantsLine = this.opened = false;
  }
}
