// The host in a notebook: answers come from Python, over the widget's channel.

const KERNEL_ENDS = ["restarting", "autorestarting", "starting", "terminating", "dead"];
const NOT_OPENED = { error: "This was not opened while Python was there.\nRun the cell again to see it." };
const NO_REPLY = { error: "Python did not answer.\nIf the kernel was restarted, run the cell again." };

// One widget's channel, and the explorers on the page that use it.
class Channel {
  constructor(model) {
    Object.assign(this, { model, shells: new Set(), waiting: new Map(), requests: 0, gone: false });
    this.name = Math.random().toString(36); // every window that shows the notebook hears every reply
    model.on("msg:custom", ({ id }, [content]) => this.settle(id, JSON.parse(new TextDecoder().decode(content))));
    model.on("change:_opening", () => this.open());
    this.open();
    this.watch();
  }

  // The widget manager notices a restart that was asked for, but neither a crash nor a shutdown.
  async watch() {
    const manager = this.model.widget_manager;
    manager?.kernel?.statusChanged?.connect((_, status) => KERNEL_ENDS.includes(status) && this.lose());
    manager?.kernel?.disposed?.connect(() => this.lose());
    const own = await manager?.get_model?.(this.model.get("_id"));
    own?.on("comm:close", () => this.lose());
    own?.on("comm_live_update", () => own.comm_live || this.lose());
    if (own?.comm_live === false) this.lose(); // it comes from the state in a saved notebook
  }

  lose() {
    this.gone = true;
    for (const id of [...this.waiting.keys()]) this.settle(id, NOT_OPENED);
    for (const shell of this.shells) shell.losePython();
  }

  open() {
    this.answers = new Map(Object.entries(JSON.parse(this.model.get("_opening")).answers));
    for (const shell of this.shells) shell.open(this.model.get("_view"));
  }

  request(message) {
    const id = `${this.name} ${this.requests++}`;
    // A kernel that has never heard of this widget goes idle with no reply.
    const status = ({ content }) => content.execution_state === "idle" && this.settle(id, NO_REPLY);
    return new Promise((resolve) => {
      if (this.gone) return resolve(NOT_OPENED);
      this.waiting.set(id, resolve);
      try {
        this.model.send({ id, ...message }, { iopub: { status } });
      } catch {
        this.lose();
      }
    });
  }

  settle(id, answer) {
    this.waiting.get(id)?.(answer);
    this.waiting.delete(id);
  }

  ask(question) {
    const known = this.answers;
    if (!known.has(question)) {
      const answer = this.request({ question });
      known.set(question, answer);
      answer.then((found) => found.error && known.delete(question));
    }
    return known.get(question);
  }

  show(holder) {
    const { model } = this;
    const shell = new Shell({
      kind: model.get("_kind"),
      ask: (question) => this.ask(question),
      act: (action, view, value) => this.request({ action, view, value }),
      remember: (view) => {
        if (this.gone) return;
        model.set("_view", view);
        model.save_changes();
      },
    });
    this.shells.add(shell);
    put(holder, shell.node);
    if (this.gone) shell.losePython();
    shell.open(model.get("_view"));
    return () => this.shells.delete(shell);
  }
}

// Under a Jupyter server a cell's output is the summary alone, and the explorer takes its place on the page.
// Each widget runs its own copy of this script, so they share one observer through a global.
function replaceSummaries(id, channel) {
  const shared = (globalThis[Symbol.for("toolkit.explorers")] ??= { channels: new Map() });
  const summaries = document.getElementsByClassName("tkx-summary");
  const replace = () => {
    for (const summary of [...summaries]) {
      const own = shared.channels.get(summary.classList[1]);
      if (!own || own.gone) continue; // a notebook that is reopened gets a new channel, if its kernel still lives
      summary.className = "tex2jax_ignore mathjax_ignore"; // PTX has dollar signs
      summary.closest(".rendered_html, .jp-RenderedHTMLCommon")?.classList.remove("rendered_html", "jp-RenderedHTMLCommon");
      own.show(summary);
    }
  };
  shared.channels.set(`tkx-${id}`, channel);
  if (!shared.observer) (shared.observer = new MutationObserver(replace)).observe(document.body, { childList: true, subtree: true });
  replace();
}

export default () => {
  let channel;
  return {
    initialize({ model }) {
      channel = new Channel(model);
      replaceSummaries(model.get("_id"), channel);
    },
    render: ({ el }) => channel.show(el),
  };
};
