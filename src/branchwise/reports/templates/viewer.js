"use strict";
const ROW_HEIGHT = 24, REPLAY_MILLISECONDS = 350, MOST_INDENT = 32;
const $ = (id) => document.getElementById(id);
const { fields, trees } = JSON.parse($("data").textContent);
let tree, nodes = [], shown = [], selected, replay;

function element(tag, text, className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}
const figure = (value) => (value === null ? "" : value.toFixed(3));

function listProblems() {
  const verdicts = { true: "✓", false: "✗", null: "·" };
  const options = trees.flatMap((one, at) => {
    const question = one.nodes[0][fields.indexOf("text")].slice(0, 80);
    const seed = one.seed === null ? "" : ` (seed ${one.seed})`;
    const label = `${verdicts[one.correct]} ${one.id}: ${question}${seed}`;
    return $("wrong").checked && one.correct !== false ? [] : [new Option(label, at)];
  });
  $("problem").replaceChildren(...options);
  openProblem();
}

function openProblem() {
  stopReplay();
  tree = trees[$("problem").value] ?? { nodes: [], solutions: [], chosen: null };
  nodes = tree.nodes.map((row, index) => ({
    ...Object.fromEntries(fields.map((name, at) => [name, row[at]])), index, children: [],
  }));
  // Nodes are stored in the order of their creation, so an expansion is a run of siblings.
  let frame = 0, expanded;
  for (const node of nodes) {
    node.above = nodes[node.parent];
    node.level = node.above ? node.above.level + 1 : 0;
    node.above?.children.push(node);
    const state = node.above?.merged_into ?? node.parent;
    const goesOn = node.rollout && node.above.rollout;
    if (node.above && !goesOn && state !== expanded) [frame, expanded] = [frame + 1, state];
    node.frame = frame;
  }
  for (let node = nodes[tree.chosen]; node; node = node.above) node.chosen = true;
  const scored = nodes.map((node) => node.value).filter((value) => value !== null);
  tree.range = scored.reduce(([a, b], v) => [Math.min(a, v), Math.max(b, v)], [0, 1]);
  const rank = (node) => (node.chosen ? Infinity : node.value ?? -Infinity);
  for (const node of nodes) {
    node.children.sort((a, b) => rank(b) - rank(a) || a.index - b.index);
  }
  $("frame").max = frame;
  $("frame").value = frame;
  $("tree").classList.toggle("wrong", tree.correct === false);
  selected = nodes[0];
  arrange();
}

function arrange() {
  const frame = +$("frame").value;
  const wanted = (node) =>
    node.frame <= frame && ($("merged").checked || node.merged_into === null || node.children.length);
  const stack = nodes.filter((node) => !node.above && wanted(node)).reverse();
  for (shown = []; stack.length; ) {
    const node = stack.pop();
    shown.push(node);
    if (!node.folded) for (const child of node.children.toReversed()) if (wanted(child)) stack.push(child);
  }
  $("rows").style.height = `${shown.length * ROW_HEIGHT}px`;
  $("status").textContent = nodes.length
    ? `${tree.method}: expansion ${frame} of ${$("frame").max}, ${shown.length} of ${nodes.length} nodes`
    : "No answer is wrong.";
  while (selected && !shown.includes(selected)) selected = selected.above;
  select(selected ?? shown[0]);
}

function fate(node) {
  if (node.index === tree.chosen) return "chosen";
  if (node.merged_into !== null) return "merged";
  if (node.pruned) return "pruned";
  if (tree.solutions.includes(node.index)) return "candidate";
  return node.finished ? "finished" : node.rollout ? "rollout" : "";
}

// Only the rows in view exist, so the size of the tree does not matter.
function draw() {
  const first = Math.floor($("tree").scrollTop / ROW_HEIGHT);
  const count = Math.ceil($("tree").clientHeight / ROW_HEIGHT) + 1;
  const rows = shown.slice(first, first + count).map((node, at) => {
    const row = element("div", "", `row ${node.chosen ? "chosen" : fate(node)}`);
    const mark = node.children.length ? (node.folded ? "▸" : "▾") : " ";
    const step = element("span", `${mark} ${node.text.trim().replaceAll("\n", " ⏎ ")}`, "step");
    step.style.paddingLeft = `${Math.min(node.level, MOST_INDENT) * 14}px`;
    const value = element("span", figure(node.value), "figure bar"), [low, high] = tree.range;
    value.style.setProperty("--share", `${(100 * ((node.value ?? low) - low)) / (high - low)}%`);
    row.append(step, value, element("span", figure(node.deviation), "figure"));
    row.append(element("span", node.visits || "", "figure"), element("span", fate(node), "fate"));
    Object.assign(row, { id: `node-${node.index}`, role: "treeitem", ariaLevel: node.level + 1 });
    row.ariaSelected = node === selected;
    if (node.children.length) row.ariaExpanded = !node.folded;
    row.classList.toggle("new", node.frame === +$("frame").value && node.frame < $("frame").max);
    row.style.top = `${(first + at) * ROW_HEIGHT}px`;
    row.onclick = () => (node === selected ? fold(!node.folded) : select(node));
    return row;
  });
  $("rows").replaceChildren(...rows);
}

function select(node) {
  selected = node;
  const path = [];
  for (let step = node; step; step = step.above) path.push(step.above ? step.text : `${step.text}\n\n`);
  $("path").textContent = path.reverse().join("");
  const facts = node && {
    value: figure(node.value), uncertainty: figure(node.deviation), prior: figure(node.prior),
    visits: node.visits, "mean backed up": figure(node.q), children: node.children.length,
    "merged into": nodes[node.merged_into]?.text ?? "", expansion: node.frame,
  };
  const known = Object.entries(facts ?? {}).filter(([, fact]) => fact !== "");
  $("facts").replaceChildren(...known.flatMap(([k, v]) => [element("dt", k, "faint"), element("dd", v)]));
  const top = shown.indexOf(node) * ROW_HEIGHT, view = $("tree");
  view.scrollTop = Math.max(Math.min(view.scrollTop, top), top + ROW_HEIGHT - view.clientHeight);
  view.setAttribute("aria-activedescendant", `node-${node?.index}`);
  draw();
}

function move(rows) {
  select(shown[Math.max(0, Math.min(shown.length - 1, shown.indexOf(selected) + rows))]);
}

function fold(folded) {
  if (!selected) return;
  if (selected.children.length && folded !== !!selected.folded) selected.folded = folded;
  else if (folded) selected = selected.above ?? selected;
  arrange();
}

function showFrame(frame) {
  $("frame").value = frame;
  selected = nodes.find((node) => node.frame === +$("frame").value);
  arrange();
}

function showChosen() {
  for (const node of nodes) if (node.chosen) node.folded = false;
  $("frame").value = $("frame").max;
  selected = nodes[tree.chosen] ?? selected;
  arrange();
}

function stopReplay() {
  replay = clearInterval(replay);
  $("play").textContent = "Replay";
}

function toggleReplay() {
  if (replay) return stopReplay();
  const atEnd = () => $("frame").value === $("frame").max;
  if (atEnd()) showFrame(0);
  $("play").textContent = "Pause";
  replay = setInterval(() => (atEnd() ? stopReplay() : showFrame(+$("frame").value + 1)), REPLAY_MILLISECONDS);
}

function turn(by) {
  const list = $("problem");
  list.selectedIndex = (list.selectedIndex + by + list.length) % list.length;
  openProblem();
}

const page = () => Math.floor($("tree").clientHeight / ROW_HEIGHT);
const keys = {
  ArrowDown: () => move(1), ArrowUp: () => move(-1),
  PageDown: () => move(page()), PageUp: () => move(-page()),
  End: () => move(Infinity), Home: () => move(-Infinity),
  ArrowLeft: () => fold(true), ArrowRight: () => fold(false),
  "]": () => showFrame(+$("frame").value + 1), "[": () => showFrame($("frame").value - 1),
  n: () => turn(1), p: () => turn(-1), c: showChosen, " ": toggleReplay,
  w: () => $("wrong").click(), m: () => $("merged").click(),
};
$("tree").onkeydown = (event) => {
  if (!(event.key in keys) || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  keys[event.key]();
};
$("tree").onscroll = window.onresize = draw;
$("problem").onchange = openProblem;
$("wrong").onchange = listProblems;
$("merged").onchange = arrange;
$("frame").oninput = () => showFrame($("frame").value);
$("play").onclick = toggleReplay;
listProblems();
$("tree").focus();
