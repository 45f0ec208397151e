// The pane that describes the selected node.
const SIBLINGS_SHOWN = 8, QUOTED_LETTERS = 60;
const $ = (id) => document.getElementById(id);
const figure = (value) => (value === null ? "" : value.toFixed(3));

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
    "prior, from the policy": node && figure(node.prior), visits: node?.visits,
    "mean value of its visits": node && figure(node.q), "sampled in expansion": node?.frame,
  };
  const known = Object.entries(facts).filter(([, fact]) => fact);
  $("facts").replaceChildren(...known.flatMap(([k, v]) => [element("dt", k, "faint"), element("dd", v)]));
}

function why(node) {
  if (!node.home) return "This is the question.";
  const ahead = (a, b) => b.taken - a.taken || b.visits - a.visits || (b.value ?? 0) - (a.value ?? 0);
  const [winner, second] = node.siblings.toSorted(ahead);
  if (!second) return "It is the only distinct step here.";
  if (node === winner) return `It beat “${brief(second)}”. ${reason(winner, second)}`;
  return `“${brief(winner)}” beat it. ${reason(winner, node)}`;
}

function reason(winner, loser) {
  if (winner.visits > loser.visits) {
    const means = loser.q === null ? "" : `, with a mean value of ${figure(winner.q)} against ${figure(loser.q)}`;
    return `The winner had ${winner.visits} visits against ${loser.visits}${means}.`;
  }
  if (winner.value === null || loser.value === null) {
    return winner.taken
      ? "These steps were not scored. The winner's solution was chosen in the final vote."
      : "These steps were not scored, and neither led to the chosen answer.";
  }
  const values = `${figure(winner.value)} against ${figure(loser.value)}`;
  if (winner.value > loser.value) return `The winner has the higher value, ${values}.`;
  if (winner.value === loser.value) return `Their values tie at ${figure(winner.value)}.`;
  if (loser.pruned && !loser.children.length && !loser.finished) {
    return `The winner's value is lower, ${values}. The other was dropped all the same: it met a ` +
      "limit on length, or the selection rule allowed for uncertainty.";
  }
  return `The winner's value is lower, ${values}, but its path led to the chosen answer.`;
}

function siblingRows(node) {
  const listed = new Set([...node.siblings.slice(0, SIBLINGS_SHOWN), node]);
  const cells = (one) => [brief(one), figure(one.value), one.visits || ""];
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
