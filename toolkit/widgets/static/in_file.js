// The host in a saved page: answers are in the page, each compressed alone.

const saved = JSON.parse(document.getElementById("toolkit-data").textContent);
const unpacked = new Map();

async function unpack(packed) {
  if (!packed) return { error: "This page was saved without this part." };
  const bytes = Uint8Array.from(atob(packed), (character) => character.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

function ask(question) {
  if (!unpacked.has(question)) unpacked.set(question, unpack(saved.answers[question]));
  return unpacked.get(question);
}

const shell = new Shell({ kind: saved.kind, ask, remember() {} });
document.querySelector("main").append(shell.node);
shell.open(saved.view);
