// The list of rows, the controls, and the address that remembers them.
const ROW_HEIGHT = 24, REPLAY_MILLISECONDS = 500, MOST_INDENT = 20, ADDRESS_MILLISECONDS = 100;
const SWITCHES = ["wrong", "merged", "thinking"];
const { fields, trees, reasons } = JSON.parse($("data").textContent);
let tree, nodes = [], expanded = [], shown = [], range, selected, replay, addressing, byPointer;

const frame = () => +$("frame").value;
const replaying = () => frame() < +$("frame").max || !!replay;

function listProblems() {
  const verdicts = { true: "✓", false: "✗", null: "·" };
  const options = trees.flatMap((one, at) => {
    const question = one.nodes[0][fields.indexOf("text")].slice(0, 80);
    const seed = one.seed === null ? "" : ` (seed ${one.seed})`;
    const label = `${verdicts[one.correct]} ${one.id}: ${question}${seed}`;
    const wanted = !$("wrong").checked || one.correct === false;
    return wanted ? [new Option(label, at, false, one === tree)] : [];
  });
  $("problem").replaceChildren(...options);
  if (!tree || tree !== trees[$("problem").value]) openProblem();
  else remember();
}

function openProblem() {
  stopReplay();
  tree = trees[$("problem").value];
  ({ nodes, expanded } = linked(tree ?? { nodes: [], solutions: [], right: [] }, fields));
  const values = nodes.map((node) => node.value).filter((value) => value !== null);
  range = values.reduce(([low, high], value) => [Math.min(low, value), Math.max(high, value)], [0, 1]);
  $("frame").max = expanded.length - 1;
  $("frame").value = expanded.length - 1;
  document.body.classList.toggle("wrong", tree?.correct === false);
  $("note").textContent = noteOn(tree);
  selected = nodes[0];
  arrange();
}

function noteOn(one) {
  const reason = reasons[one?.status] ? `There is no answer, because ${reasons[one.status]}.` : "";
  const kept = one?.method === "candidates" ? "Only the candidates were kept; save_trees keeps every step." : "";
  const tier = one?.tier ? `This is the search of the tier '${one.tier}'.` : "";
  return [tier, reason, kept].filter(Boolean).join(" ");
}

function arrange() {
  const roots = gather(nodes, frame(), $("merged").checked, $("thinking").checked);
  const row = rowOf(selected);
  for (let above = row?.home; above; above = above.home) above.folded = false;
  shown = flattened(roots);
  $("rows").style.height = `${shown.length * ROW_HEIGHT}px`;
  $("status").textContent = tree
    ? `${tree.method}: expansion ${frame()} of ${$("frame").max}, ${shown.length} rows for ${nodes.length} nodes`
    : "No answer is wrong.";
  select(row ?? shown[0]);
}

const isExpanding = (node) => replaying() && node === rowOf(expanded[frame()]);

function fate(node) {
  if (isExpanding(node)) return "expanding";
  if (node === rowOf(nodes[tree.chosen]) && !replaying()) return "chosen";
  if (node.merged_into !== null) return "merged";
  if (node.shownRight) return "right";
  if (node.pruned && !replaying()) return "pruned";
  if (node.candidate && !replaying()) return "candidate";
  if (node.finished) return "finished";
  return node.rollout && tree.method !== "candidates" ? "rollout" : "";
}

// Only the rows in view exist, so the size of the tree does not matter.
function draw() {
  const first = Math.floor($("tree").scrollTop / ROW_HEIGHT);
  const count = Math.ceil($("tree").clientHeight / ROW_HEIGHT) + 1;
  const rows = shown.slice(first, first + count).map((node, at) => {
    const row = element("div", "", `row ${fate(node)} ${node.taken ? "chosen" : ""}`);
    const mark = node.children.length ? (node.folded ? "▸" : "▾") : " ";
    const more = node.hidden ? `[${node.hidden + 1} steps of thinking] ` : "";
    const text = node.text.trim().replaceAll("\n", " ⏎ ") || "(end of text)";
    const step = element("span", `${mark} ${more}${text}`, "step");
    step.style.paddingLeft = `${Math.min(node.indent, MOST_INDENT) * 14}px`;
    const value = element("span", figure(node.value), "figure bar"), [low, high] = range;
    value.style.setProperty("--share", `${(100 * ((node.value ?? low) - low)) / (high - low)}%`);
    row.append(step, element("span", node.copies > 1 ? `×${node.copies}` : "", "figure"), value);
    row.append(element("span", figure(node.deviation), "figure"));
    row.append(element("span", visitsOf(node), "figure"), element("span", fate(node), "fate"));
    Object.assign(row, { id: `node-${node.index}`, role: "treeitem", ariaLevel: node.level + 1 });
    row.ariaSelected = node === selected;
    if (node.children.length) row.ariaExpanded = !node.folded;
    row.classList.toggle("new", replaying() && node.frame === frame() && !!node.above);
    row.style.top = `${(first + at) * ROW_HEIGHT}px`;
    row.onclick = () => (node === selected ? fold(!node.folded) : select(node));
    return row;
  });
  $("rows").replaceChildren(...rows);
}

function select(node) {
  selected = node;
  describe(node);
  const top = shown.indexOf(node) * ROW_HEIGHT, view = $("tree");
  const below = replaying() ? view.clientHeight / 2 : ROW_HEIGHT; // room for the new children
  view.scrollTop = Math.max(Math.min(view.scrollTop, top), top + below - view.clientHeight);
  view.setAttribute("aria-activedescendant", `node-${node?.index}`);
  draw();
  remember();
}

// Browsers limit how often the address may change, so a held key changes it only at the end.
function remember() {
  clearTimeout(addressing);
  addressing = setTimeout(() => {
    const place = new URLSearchParams();
    if (tree) place.set("problem", tree.id);
    if (tree && tree.seed !== null) place.set("seed", tree.seed);
    if (selected) place.set("node", selected.index);
    if (frame() < +$("frame").max) place.set("expansion", frame());
    for (const name of SWITCHES) if ($(name).checked) place.set(name, 1);
    history.replaceState(null, "", `#${place}`);
  }, ADDRESS_MILLISECONDS);
}

function recall() {
  const place = new URLSearchParams(location.hash.slice(1));
  for (const name of SWITCHES) $(name).checked = place.has(name);
  const seeded = (one) => !place.has("seed") || `${one.seed}` === place.get("seed");
  tree = trees.find((one) => one.id === place.get("problem") && seeded(one));
  const isUnknown = place.has("problem") && !tree;
  listProblems();
  openProblem();
  if (isUnknown) {
    $("note").textContent = `This page has no problem “${place.get("problem")}”, so it shows the first one.`;
    return;
  }
  if (place.has("expansion")) $("frame").value = place.get("expansion");
  selected = nodes[place.get("node")] ?? selected;
  arrange();
}

function move(rows) {
  select(shown[Math.max(0, Math.min(shown.length - 1, shown.indexOf(selected) + rows))]);
}

function fold(folded) {
  if (!selected) return;
  if (selected.children.length && folded !== !!selected.folded) selected.folded = folded;
  else if (folded) selected = selected.home ?? selected;
  arrange();
}

function showFrame(number) {
  $("frame").value = number;
  selected = expanded[frame()] ?? nodes[0];
  if (selected) selected.folded = false;
  arrange();
}

function showChosen() {
  stopReplay();
  $("frame").value = $("frame").max;
  selected = nodes[tree?.chosen] ?? selected;
  arrange();
}

function stopReplay() {
  replay = clearInterval(replay);
  $("play").textContent = "Replay";
}

function toggleReplay() {
  const atEnd = () => frame() === +$("frame").max;
  if (replay) return stopReplay(), draw();
  if (atEnd()) showFrame(0);
  $("play").textContent = "Pause";
  replay = setInterval(() => (atEnd() ? showChosen() : showFrame(frame() + 1)), REPLAY_MILLISECONDS);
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
  "]": () => showFrame(frame() + 1), "[": () => showFrame(frame() - 1),
  n: () => turn(1), p: () => turn(-1), c: showChosen, " ": toggleReplay,
  w: () => $("wrong").click(), m: () => $("merged").click(), t: () => $("thinking").click(),
};
document.onpointerdown = () => (byPointer = true);
document.onkeydown = (event) => {
  if (event.key === "Tab") byPointer = false;
  if (!Object.hasOwn(keys, event.key) || event.ctrlKey || event.metaKey || event.altKey) return;
  // A control that was reached by Tab keeps the keys that operate it.
  const operating = event.key.length > 1 || event.key === " ";
  if (operating && !byPointer && event.target.matches("select, input, button, summary, aside")) return;
  event.preventDefault();
  $("tree").focus();
  keys[event.key]();
};
$("tree").onscroll = window.onresize = draw;
window.onhashchange = recall;
$("problem").onchange = openProblem;
$("wrong").onchange = listProblems;
$("merged").onchange = $("thinking").onchange = arrange;
$("frame").oninput = () => showFrame(frame());
$("play").onclick = toggleReplay;
recall();
$("tree").focus();
