// A saved tree as linked nodes, and which of them are shown. Nothing here touches the page.
const LONG_THINKING = 4; // steps in a row

function linked(tree, fields) {
  const nodes = tree.nodes.map((row, index) => {
    const node = { index };
    fields.forEach((name, at) => (node[name] = row[at]));
    return node;
  });
  for (let node = nodes[tree.chosen]; node; node = nodes[node.parent]) {
    node.chosen = true;
    if (node.merged_into !== null) promote(node, nodes);
  }
  // Nodes are stored in the order of their creation, so an expansion is a run of siblings.
  const expanded = [undefined];
  for (const node of nodes) {
    node.above = nodes[node.parent];
    const state = nodes[node.above?.merged_into ?? node.parent];
    const goesOn = node.rollout && node.above?.rollout;
    if (node.above && !goesOn && state !== expanded.at(-1)) expanded.push(state);
    node.frame = expanded.length - 1;
    markThinking(node);
  }
  for (const index of tree.solutions) nodes[index].candidate = true;
  for (const index of tree.right) nodes[index].right = true;
  return { nodes, expanded };
}

// A merged group is shown as the member that the chosen solution has, with the group's figures.
function promote(member, nodes) {
  const head = nodes[member.merged_into];
  for (const node of nodes) if (node === head || node.merged_into === head.index) node.merged_into = member.index;
  for (const name of ["value", "prior", "visits", "q", "pruned"]) [member[name], head[name]] = [head[name], member[name]];
  member.merged_into = null;
}

function markThinking(node) {
  if (!node.above) return;
  const opens = node.text.lastIndexOf("<think>"), closes = node.text.lastIndexOf("</think>");
  node.leavesOpen = opens > closes || (!!node.above.leavesOpen && closes < 0);
  node.thinking = node.leavesOpen || closes >= 0;
  // A chat template may have opened the thinking itself.
  if (closes >= 0 && opens < 0) {
    for (let step = node.above; step.above && !step.thinking; step = step.above) step.thinking = true;
  }
}

// Gives each node its `row`, the node that stands for it, and each row its `children`.
function gather(nodes, frame, withCopies, withThinking) {
  const roots = [], born = nodes.filter((node) => node.frame <= frame);
  for (const node of nodes) {
    Object.assign(node, { row: null, children: [], copies: 0, hidden: 0, taken: false, twins: null });
    Object.assign(node, { shownRight: false, continued: Infinity }); // the second is an expansion
  }
  for (const node of born) {
    const home = (node.home = node.above?.row);
    node.row = withCopies ? node : nodes[node.merged_into] ?? twinOf(node, home);
    node.row.copies += 1;
    node.row.taken ||= !!node.chosen;
    node.row.shownRight ||= !!node.right;
    if (home) home.continued = Math.min(home.continued, node.frame);
    if (node.row === node) (home?.children ?? roots).push(node);
  }
  const rank = (node) => (node.taken ? Infinity : node.value ?? -Infinity);
  for (const node of born) node.children.sort((a, b) => rank(b) - rank(a) || a.index - b.index);
  if (!withThinking) {
    for (const node of born) if (node.row === node && node.thinking) foldThinking(node);
  }
  return roots;
}

// Whole solutions are never merged by the search, though many begin alike.
function twinOf(node, home) {
  if (!node.rollout || !home) return node;
  home.twins ??= new Map();
  if (!home.twins.has(node.text)) home.twins.set(node.text, node);
  return home.twins.get(node.text);
}

function foldThinking(first) {
  const rest = [];
  let last = first;
  while (last.children.length === 1 && last.children[0].thinking) rest.push((last = last.children[0]));
  if (rest.length + 1 < LONG_THINKING) return;
  for (const node of rest) node.row = first;
  for (const child of last.children) child.home = first;
  Object.assign(first, { children: last.children, hidden: rest.length });
}

function rowOf(node) {
  while (node && node.row !== node) node = node.row ?? node.above;
  return node;
}

// The rows from top to bottom. A path is indented where it branches, and not at every step.
function flattened(roots) {
  const shown = [], stack = roots.toReversed();
  while (stack.length) {
    const node = stack.pop(), home = node.home;
    node.siblings = home?.children ?? roots;
    node.level = home ? home.level + 1 : 0;
    const branches = home && (node.siblings.length > 1 || home.siblings.length > 1);
    node.indent = home ? home.indent + branches : 0;
    shown.push(node);
    if (!node.folded) for (const child of node.children.toReversed()) stack.push(child);
  }
  return shown;
}
