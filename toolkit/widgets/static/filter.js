// The filter over trials: "registers<64 and num_warps=4,8 or wrong". It throws a Refusal for what it cannot read.

const WORD_COLUMNS = ["status", "variant", "reason"];
const SIGN = "<=|>=|!=|==|=|<|>";
const ORDERS = { "<=": (a, b) => a <= b, ">=": (a, b) => a >= b, "<": (a, b) => a < b, ">": (a, b) => a > b };
const decimals = (text) => text.match(/\.(\d*)/)?.[1].length ?? 0;

function matching(trials, text) {
  const tight = text.replace(new RegExp(String.raw`\s*(${SIGN}|,)\s*`, "g"), "$1").replace(/&+/g, " and ").replace(/\|+/g, " or ");
  const terms = tight.split(/\s+|,(?=[\w.]+[<>=!])/).filter(Boolean);
  const joins = (term) => /^(and|or)$/i.test(term ?? "and");
  const alternatives = [[]];
  for (const [at, term] of terms.entries()) {
    if (!joins(term)) alternatives.at(-1).push(condition(trials, term));
    else if (joins(terms[at - 1]) || joins(terms[at + 1])) throw new Refusal(`"${term}" needs a condition on each side.`);
    else if (term.toLowerCase() === "or") alternatives.push([]);
  }
  return trials.all.filter((at) => alternatives.some((tests) => tests.every((test) => test(at))));
}

function condition(trials, term) {
  const columnOf = (name) => trials.columns.find((c) => c === name) ?? trials.columns.find((c) => c.toLowerCase() === name.toLowerCase());
  const [, name, sign, wanted] = term.match(new RegExp(`^([^<>=!]+)(${SIGN})([^<>=!]*)$`)) ?? [];
  if (/[()]|^not$/i.test(term)) throw new Refusal('There are no brackets, and no "not". Use and, or, != and lists such as num_warps=4,8.');
  if (!name) {
    if (/[<>=!]/.test(term) || columnOf(term)) throw new Refusal(`"${term}" is no comparison. Write a column, one of = != < <= > >=, and a value.`);
    const holds = (at) => WORD_COLUMNS.some((column) => trials.get(at, column).toLowerCase().includes(term.toLowerCase()));
    if (!trials.all.some(holds)) throw new Refusal(`No status, variant or reason has the word "${term}". The columns are ${trials.columns.join(", ")}.`);
    return holds;
  }
  const column = columnOf(name);
  if (!column) throw new Refusal(`There is no column ${name}. Filter by ${trials.columns.join(", ")}.`);
  const words = wanted.split(",").filter(Boolean);
  if (!words.length) throw new Refusal(`"${term}" lacks a value.`);
  const tests = words.map((word) => comparison(trials, column, ORDERS[sign], word.replace(/^["']|["']$/g, "")));
  return (at) => trials.get(at, column) != null && tests.some((test) => test(trials.get(at, column))) !== (sign === "!=");
}

// A figure is compared as it is shown, or as finely as it was typed: occupancy=56% finds 0.5625.
function comparison(trials, column, order, word) {
  const values = trials.values(column).filter((value) => value != null);
  if (!values.length) throw new Refusal(`No trial has a ${column}.`);
  const isShare = column === "occupancy";
  let typed = isShare ? word.replace(/%$/, "") : word;
  if (typeof values[0] === "number" && /^-?(\d+\.?\d*|\.\d+)(e-?\d+)?$/i.test(typed)) {
    const inFull = isShare && typed === word && typed <= 1 ? 100 * typed : typed;
    if (inFull !== typed || /e/i.test(typed)) typed = `${Number(Number(inFull).toPrecision(12))}`;
    const rounded = (value) => {
      const digits = Math.min(20, Math.max(decimals(typed), order ? decimals(figure(column, value)) : 0));
      return FIGURES.includes(column) ? Number((isShare ? 100 * value : value).toFixed(digits)) : value;
    };
    return (value) => typeof value === "number" && (order ? order(rounded(value), Number(typed)) : rounded(value) === Number(typed));
  }
  const same = (value) => `${value}`.toLowerCase() === word.toLowerCase();
  if (!order && values.some(same)) return same;
  if (typeof values[0] === "number") throw new Refusal(`${column} is a number, and "${word}" is not.`);
  if (order) throw new Refusal(`${column} is text. Compare it with = or !=.`);
  throw new Refusal(`No trial has ${column}=${word}. There are: ${values.slice(0, 12).map((value) => `${value}`.slice(0, 80)).join(", ")}.`);
}
