// Lines of code. They are coloured here, as they come into sight, since a large model has millions.

const NUMBER = String.raw`(?<number>\b\d[\w.]*)`;
const STRING = String.raw`(?<string>"[^"]*"|'[^']*')`;
const words = (list) => String.raw`\b(?:${list.replaceAll(" ", "|")})\b`;
const grammar = (...rules) => new RegExp([...rules, STRING, NUMBER, String.raw`[%$!#]?\w+`].join("|"), "g");
const MLIR = grammar(
  String.raw`(?<keyword>\b[a-z_]+\.[\w.]+)`,
  String.raw`(?<type>\btensor\b|(?:bf16|[fi]\d+)\b)`,
);
const ASSEMBLY = (comment) =>
  grammar(
    String.raw`(?<comment>${comment}|/\*.*?\*/)`,
    String.raw`(?<keyword>(?<=^\s*(?:/\*\w+\*/\s*)?(?:@!?%?\w+\s+)?)[A-Za-z][\w.:]*(?=[\s;]|$))`,
    String.raw`(?<type>\.[a-z]\w*)`,
  );
const GRAMMARS = {
  python: grammar(
    "(?<comment>#.*)",
    `(?<keyword>${words("def return for in if else elif with while and or not None True False del class lambda")})`,
    String.raw`(?<call>\b[A-Za-z_]\w*(?=\())`,
  ),
  cpp: grammar(
    "(?<comment>//.*|#.*)",
    `(?<keyword>${words("for if else return auto const extern static_cast void")})`,
    `(?<type>${words("float double bool int int32_t int64_t")})`,
  ),
  ttir: MLIR,
  ttgir: MLIR,
  llir: grammar(
    "(?<comment>;.*)",
    String.raw`(?<keyword>(?<=^\s*(?:%[\w.]+ = )?)(?:tail )?[a-z]+\b)`,
    String.raw`(?<type>\b(?:i\d+|ptr|float|half|bfloat|double|void)\b)`,
  ),
  ptx: ASSEMBLY("//.*"),
  sass: ASSEMBLY("//.*"),
  amdgcn: ASSEMBLY(";.*"),
};
const MEMORY_ACCESS = /\b(LDG|STG|ATOMG|(ld|st|atom)\.global|tt\.(load|store)|(global|buffer)_(load|store))/;
const LONGEST_COLOURED = 2000;

function coloured(text, language) {
  if (text.length > LONGEST_COLOURED) return [text];
  const parts = [];
  let done = 0;
  for (const found of text.matchAll(GRAMMARS[language] ?? GRAMMARS.python)) {
    const kind = Object.keys(found.groups).find((name) => found.groups[name]);
    if (!kind) continue;
    parts.push(text.slice(done, found.index), h("span", { class: `tkx-${kind}` }, found[0]));
    done = found.index + found[0].length;
  }
  return [...parts, text.slice(done)];
}

// A pane of [number, text, link] rows under a heading, with a box to find text.
class Listing {
  constructor(side, onpick = () => {}) {
    this.lines = [];
    this.mark = () => "";
    this.rows = new Rows("tkx-code", (at) => onpick(this.lines[at], at));
    this.heading = h("div", { class: "tkx-heading" });
    this.tally = h("span", { class: "tkx-quiet" });
    this.search = h("input", {
      type: "search",
      placeholder: "find",
      "aria-label": `Find on the ${side}`,
      oninput: () => {
        this.repaint();
        this.step(0);
      },
      onkeydown: onEnter((event) => this.step(event.shiftKey ? -1 : 1)),
    });
    const foot = h(
      "div",
      { class: "tkx-foot" },
      this.search,
      button("↑", () => this.step(-1), { "aria-label": "Previous" }),
      button("↓", () => this.step(1), { "aria-label": "Next" }),
      this.tally,
      copyButton("Copy", () => this.copy ?? this.lines.filter((line) => line[0] || line[1]).map((line) => line[1]).join("\n")),
    );
    this.node = h("section", { class: `tkx-pane tkx-${side}` }, this.heading, this.rows.node, foot);
  }

  // `copy` is what the button copies, where that is not the lines.
  show(lines, language, copy) {
    if (lines !== this.lines) this.rows.cursor = -1;
    Object.assign(this, { lines, language, copy, mark: () => "", asked: false });
    this.repaint();
  }

  explain(text) {
    this.show(text.split("\n").map((line) => [null, line]), "prose");
  }

  // `mark(line, at)` gives a row's classes. Those with "tkx-lit" are what the arrows step through.
  light(mark, follow, asked = true) {
    Object.assign(this, { mark, asked });
    this.repaint();
    if (!follow) return;
    // Of the many instructions of a load or a store, the access itself is the one to bring into sight.
    this.hit = Math.max(0, this.hits.findIndex((at) => MEMORY_ACCESS.test(this.lines[at][1])));
    this.step(0);
  }

  repaint() {
    const sought = this.search.value.toLowerCase();
    const holds = (text) => text.toLowerCase().includes(sought);
    const isHit = (line, at) => (sought ? holds(line[1]) : this.mark(line, at).includes("tkx-lit"));
    this.hits = this.lines.flatMap((line, at) => (isHit(line, at) ? [at] : []));
    this.hit = 0;
    const what = `${count(this.hits.length, "line")} ${sought ? "found" : "marked"}`;
    this.tally.textContent = sought || this.asked ? what : "";
    this.rows.show(this.lines.length, (at) => {
      const [number, text] = this.lines[at];
      const found = sought && holds(text) ? "tkx-found" : "";
      const body = this.language === "prose" ? text : coloured(text, this.language);
      return h("div", { class: `tkx-line ${this.mark(this.lines[at], at)} ${found}`, "data-number": number ?? "" }, body);
    });
  }

  step(by) {
    if (!this.hits.length) return;
    this.hit = (this.hit + by + this.hits.length) % this.hits.length;
    this.rows.reveal(this.hits[this.hit], 3);
  }
}
