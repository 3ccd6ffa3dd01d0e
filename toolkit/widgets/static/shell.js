// What all explorers share: the heading, the status line, and asking the host.
// A host has kind, view, ask(question) and remember(view); a live one also has act(action, view, value).

// An error that is meant for the reader. Any other is a fault of this code, and goes to the console too.
class Refusal extends Error {}
const SUPERSEDED = Symbol("a later draw has begun");

class Shell {
  constructor(host) {
    Object.assign(this, { host, live: Boolean(host.act), view: host.view, draws: 0, waits: new Set() });
    [this.top, this.status, this.bottom] = ["head", "status", "note"].map((name) => h("div", { class: `tkx-${name}` }));
    this.status.setAttribute("role", "status");
    this.explorer = new { compilation: CompilationExplorer, profile: ProfileExplorer, tuning: TuningExplorer }[host.kind](this);
    // The attribute keeps JupyterLab from taking the arrow keys.
    this.node = h("div", { class: `tkx tkx-${host.kind}`, "data-lm-suppress-shortcuts": "true" }, this.top, this.status, this.explorer.node, this.bottom);
  }

  head(title, subtitle, controls) {
    const save = this.live && button("Save as HTML", () => this.download(title));
    put(this.top, h("div", { class: "tkx-grow" }, h("strong", null, title), h("div", { class: "tkx-quiet" }, subtitle)), controls, save);
  }

  note(text) {
    put(this.bottom, text);
  }

  go(change) {
    this.view = { ...this.view, ...change };
    this.host.remember(this.view);
    return this.draw();
  }

  // An answer that arrives after the reader has moved on is dropped. With `lenient`, an error is an answer too.
  draw() {
    const own = ++this.draws;
    const ask = async (question, lenient) => {
      const answer = await this.host.ask(question);
      if (own !== this.draws) throw SUPERSEDED;
      if (answer.error && !lenient) throw new Refusal(answer.error);
      return answer;
    };
    return this.busy("Waiting for Python", () => this.explorer.draw(ask));
  }

  async act(action, value, words) {
    if (this.acting) return undefined;
    this.node.inert = this.acting = true;
    const answer = await this.busy(words, () => this.host.act(action, this.view, value));
    this.node.inert = this.acting = false;
    if (!answer?.error) return answer;
    // The controls go back to what is really on show.
    for (const input of this.node.querySelectorAll("input[name]")) input.value = input.defaultValue;
    for (const option of this.node.querySelectorAll("option")) option.selected = option.defaultSelected;
    this.report(answer.error);
    return undefined;
  }

  async busy(words, work) {
    const wait = { words };
    this.waits.add(wait);
    this.report(null);
    try {
      return await work();
    } catch (error) {
      if (error === SUPERSEDED) return undefined;
      if (!(error instanceof Refusal)) console.error(error);
      this.problem = error.message;
      return undefined;
    } finally {
      this.waits.delete(wait);
      this.report(this.problem);
    }
  }

  report(problem) {
    this.problem = problem;
    const [wait] = this.waits;
    this.node.setAttribute("aria-busy", `${Boolean(wait)}`);
    put(this.status, problem && h("pre", { class: "tkx-error" }, problem), wait && h("span", { class: "tkx-wait" }, `${wait.words}…`));
  }

  async download(title) {
    const page = await this.act("export", null, "Writing the page");
    if (!page) return;
    const href = URL.createObjectURL(new Blob([page], { type: "text/html" }));
    h("a", { href, download: `${title.match(/\w+/)?.[0] ?? "toolkit"}-${this.host.kind}.html` }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  }
}
