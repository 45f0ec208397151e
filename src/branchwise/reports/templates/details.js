// The pane that describes the selected node.
const SIBLINGS_SHOWN = 8, QUOTED_LETTERS = 60;
const $ = (id) => document.getElementById(id);
const figure = (value) => (value === null ? "" : value.toFixed(3));
// Only the count at the end is saved.
const visitsOf = (node) => (replaying() ? "" : node.visits || "");

function element(tag, text, className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

function brief(node) {
  const text = node.text.trim().replaceAll("\n", " ⏎ ") || "(end of text)";
  return text.length > QUOTED_LETTERS ? `${text.slice(0, QUOTED_LETTERS)}…` : text;
}

function describe(node) {
  $("why").textContent = node ? why(node) : "";
  $("siblings").replaceChildren(...(node?.home ? siblingRows(node) : []));
  $("path").replaceChildren(...pathParts(node));
  const facts = {
    value: node && figure(node.value), uncertainty: node && figure(node.deviation),
    "prior, from the policy": node?.above && !node.rollout && figure(node.prior),
    visits: node && visitsOf(node), "mean value of its visits": node && visitsOf(node) && figure(node.q),
    "sampled in expansion": tree?.method !== "candidates" && node?.frame,
  };
  const known = Object.entries(facts).filter(([, fact]) => fact);
  $("facts").replaceChildren(...known.flatMap(([k, v]) => [element("dt", k, "faint"), element("dd", v)]));
}

// It says only what the search knew at the expansion that is shown.
function why(node) {
  if (!node.home) return "This is the question.";
  if (node.rollout) return whyInAVote(node);
  const group = (one) => one.merged_into ?? one.index;
  const isRival = (one) => !one.rollout && group(one) !== group(node) && one.text !== node.text;
  const rivals = node.siblings.filter(isRival);
  if (!rivals.length) return "It is the only distinct step here.";
  const ahead = (a, b) =>
    a.continued - b.continued || (replaying() ? 0 : b.taken - a.taken) || (b.value ?? 0) - (a.value ?? 0);
  const [rival] = rivals.toSorted(ahead), leads = ahead(node, rival) <= 0;
  const [first, second] = leads ? [node, rival] : [rival, node];
  const [one, other] = leads ? ["this", `“${brief(rival)}”`] : [`“${brief(rival)}”`, "this"];
  let fact = `The search has gone on with neither ${one} nor ${other}.`;
  if (second.continued < Infinity) fact = `The search went on with ${one} first, and then with ${other}.`;
  else if (first.continued < Infinity) fact = `The search went on with ${one}, and not with ${other}.`;
  else if (first.taken && !replaying()) fact = `The final vote chose ${one}, and not ${other}.`;
  return [fact, values(first, second), visits(first, second)].filter(Boolean).join(" ");
}

function whyInAVote(node) {
  const sampled = "It is part of a solution that was sampled whole, so no step was chosen here.";
  return node.taken && !replaying() ? `${sampled} That solution won the final vote.` : sampled;
}

function values(first, second) {
  if (first.value === null || second.value === null) return "";
  const [a, b] = [figure(first.value), figure(second.value)];
  if (a === b) return `Both have a value of about ${a}.`;
  if (first.value > second.value) return `The former has the higher value, ${a} against ${b}.`;
  const lower = `The former has the lower value, ${a} against ${b}`;
  if (first.continued === Infinity) return `${lower}, but a vote counts all solutions with one answer.`;
  if (second.finished) return `${lower}, but the latter had ended.`;
  if (first.visits) return `${lower}, but the search also weighs their priors, ${figure(first.prior)} against ${figure(second.prior)}.`;
  return `${lower}, so something else decided, such as uncertainty or a limit on length.`;
}

function visits(first, second) {
  if (replaying() || !(first.visits || second.visits)) return "";
  return `By the end, they had ${first.visits} and ${second.visits} visits.`;
}

function siblingRows(node) {
  const listed = new Set([...node.siblings.slice(0, SIBLINGS_SHOWN), node]);
  const cells = (one) => [brief(one), figure(one.value), visitsOf(one)];
  return [null, ...listed].map((one) => {
    const row = element("tr", "", one?.taken ? "chosen" : "");
    row.append(...(one ? cells(one) : ["step", "value", "visits"]).map((c) => element(one ? "td" : "th", c)));
    if (one === node) row.ariaSelected = true;
    return row;
  });
}

function pathParts(node) {
  const path = [];
  for (let step = node; step; step = step.above) path.push(step);
  const [question, ...steps] = path.reverse();
  const text = (wanted) => steps.filter(wanted).map((step) => step.text).join("");
  const earlier = (step) => step.thinking && step !== node;
  const thoughts = element("details", "");
  thoughts.open = $("thinking").checked;
  thoughts.append(element("summary", "thinking", "faint"), element("pre", text(earlier)));
  return [
    element("pre", question?.text ?? "", "faint"),
    ...(steps.some(earlier) ? [thoughts] : []),
    element("pre", text((step) => !earlier(step))),
  ];
}
