// What all explorers share: the heading, notices, the status line, the focus, and asking the host.
// A host has kind, ask(question) and remember(view); a live one also has act(action, view, value).

// An error that is meant for the reader. Any other is a fault of this code, and goes to the console too.
class Refusal extends Error {}
const SUPERSEDED = Symbol("a later draw has begun");
const PYTHON_IS_GONE =
  "Python is gone: the notebook's kernel was restarted or has stopped, so this is a result from before. " +
  "You can still read, filter, search and copy what you have opened. Run the cell again for the rest, to recompile or to save.";
const CONTROLS = "button, input, select";

const needsPython = (control) => h("span", { class: "tkx-live" }, control);
// Controls are made anew as the explorer draws, so the one with the focus is known by where it is and what it says.
const identity = (control) => `${control.closest(".tkx-pane")?.className} ${control.name || control.ariaLabel || control.textContent}`;

class Shell {
  constructor(host) {
    Object.assign(this, { host, live: Boolean(host.act), gone: false, draws: 0, waits: new Set() });
    const parts = ["head", "gone", "notices", "status", "note"].map((name) => h("div", { class: `tkx-${name}` }));
    [this.top, this.farewell, this.notices, this.status, this.bottom] = parts;
    for (const part of parts.slice(1, 4)) part.setAttribute("role", "status");
    this.explorer = new { compilation: CompilationExplorer, profile: ProfileExplorer, tuning: TuningExplorer }[host.kind](this);
    // JupyterLab takes keys such as the arrows as its own shortcuts, unless the element with the focus has this attribute.
    const onfocusin = ({ target }) => target.setAttribute("data-lm-suppress-shortcuts", "true");
    this.node = h("div", { class: `tkx tkx-${host.kind}`, onfocusin }, parts.slice(0, 4), this.explorer.node, this.bottom);
  }

  head(title, subtitle, controls) {
    const save = this.live && needsPython(button("Save as HTML", () => this.download(title)));
    put(this.top, h("div", { class: "tkx-grow" }, h("strong", null, title), h("div", { class: "tkx-quiet" }, subtitle)), controls, save);
  }

  note(text) {
    put(this.bottom, text);
  }

  notify(notices) {
    put(this.notices, notices.map((text) => h("div", { class: "tkx-notice" }, text)));
  }

  losePython() {
    this.gone = true;
    put(this.farewell, h("div", { class: "tkx-notice" }, PYTHON_IS_GONE));
    this.report(this.problem);
  }

  open(view) {
    Object.assign(this, { view, drawn: null });
    return this.draw();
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
    return this.busy("Waiting for Python", async () => {
      try {
        await this.explorer.draw(ask);
        this.drawn = this.view;
      } catch (error) {
        // One kernel's name must never stand over another's code.
        if (error instanceof Refusal && this.drawn) {
          this.host.remember((this.view = this.drawn));
          await this.explorer.draw(ask);
          this.resetControls();
        }
        throw error;
      }
    });
  }

  async act(action, value, words) {
    if (this.acting) return undefined;
    this.acting = true;
    return this.busy(words, async () => {
      await new Promise((resolve) => setTimeout(resolve)); // the Tab that ended an edit has yet to move the focus
      this.noteFocus();
      this.node.inert = true;
      try {
        const reply = await this.host.act(action, this.view, value);
        if (!reply.error) return reply;
        this.resetControls();
        throw new Refusal(this.gone ? "Python stopped before it was done." : reply.error);
      } finally {
        this.node.inert = this.acting = false;
      }
    });
  }

  // The controls go back to what is really on show.
  resetControls() {
    for (const input of this.node.querySelectorAll("input[name]")) input.value = input.defaultValue;
    for (const option of this.node.querySelectorAll("option")) option.selected = option.defaultSelected;
  }

  async busy(words, work) {
    const wait = { words };
    this.waits.add(wait);
    this.noteFocus();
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
      if (!this.waits.size) this.restoreFocus();
    }
  }

  noteFocus() {
    const active = document.activeElement;
    if (this.node.contains(active) && active.matches(CONTROLS)) this.focused = identity(active);
  }

  // Not if the reader has gone on to something else.
  restoreFocus() {
    if (this.focused && document.activeElement?.contains(this.node)) {
      const control = [...this.node.querySelectorAll(CONTROLS)].find((each) => identity(each) === this.focused);
      control?.focus({ preventScroll: true });
      if (control?.name) control.select();
    }
    this.focused = null;
  }

  report(problem) {
    this.problem = problem;
    const [wait] = this.waits;
    this.node.setAttribute("aria-busy", `${Boolean(wait)}`);
    put(this.status, problem && h("pre", { class: "tkx-error" }, problem), wait && h("span", { class: "tkx-wait" }, `${wait.words}…`));
    if (this.gone) for (const control of this.node.querySelectorAll(`.tkx-live :is(${CONTROLS})`)) control.disabled = true;
  }

  async download(title) {
    const page = await this.act("export", null, "Writing the page");
    if (!page) return;
    const href = URL.createObjectURL(new Blob([page], { type: "text/html" }));
    h("a", { href, download: `${title.match(/\w+/)?.[0] ?? "toolkit"}-${this.host.kind}.html` }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  }
}
