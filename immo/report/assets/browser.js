"use strict";
// Text enters the page only as text nodes. Only one page of the list and one problem are ever drawn.

const PAGE_SIZE = 50;
const MARKS = { right: "✓", wrong: "✗", partly: "◐", unparsed: "?", failed: "!", unscored: "·" };
const FILTERS = {
  "all": () => true,
  "right": (episode) => episode.verdict === "right",
  "not right": (episode) => !["right", "unscored"].includes(episode.verdict),
  "unparsed": (episode) => episode.verdict === "unparsed",
  "failed": (episode) => episode.verdict === "failed",
};
const PAIRED_FILTERS = {
  "gained": (episode, beside) => episode.score > beside.score,
  "lost": (episode, beside) => episode.score < beside.score,
};

const $ = (id) => document.getElementById(id);
const data = JSON.parse($("data").textContent);
let matches = [];
let chosen = 0;

function h(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children.flat().filter((child) => child !== undefined && child !== false));
  return node;
}

function svg(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat());
  return node;
}

function offer(select, options, wanted = select.value) {
  select.replaceChildren(...options.map(([value, label]) => new Option(label, value)));
  if (options.some(([value]) => String(value) === String(wanted))) select.value = wanted;
}

const shownEval = () => data.evals[$("eval").value];
const besideEval = () => data.evals[$("beside").value];
const problemOf = (episode) => data.problems[episode.problem];
const colourOf = (member) => (data.members.includes(member) ? `m${data.members.indexOf(member) % 6}` : "plain");

// The evals of one table hold the same problems, but perhaps in another order.
function counterpart(episode) {
  const beside = besideEval();
  if (!beside) return undefined;
  beside.byId ??= new Map(beside.episodes.map((each) => [problemOf(each).id, each]));
  return beside.byId.get(problemOf(episode).id);
}

function searchable(episode) {
  if (episode.words === undefined) {
    const { id, question, hint, choices } = problemOf(episode);
    const said = episode.turns.flatMap(([, text, , thought]) => [text, thought]);
    episode.words = [id, question, hint, ...choices, ...said, episode.reply, episode.error].join("\n").toLowerCase();
  }
  return episode.words;
}

function chooseEval() {
  const index = Number($("eval").value);
  const others = [...data.evals.entries()].filter(([i, each]) => i !== index && each.table === shownEval().table);
  const above = others.findLast(([i, each]) => i < index && !each.swapped);
  offer($("beside"), [["", "nothing"], ...others.map(([i, each]) => [i, each.label])], above?.[0] ?? "");
  const groups = [...new Set(shownEval().episodes.flatMap((episode) => problemOf(episode).groups))].sort();
  offer($("group"), [["", "all"], ...groups.map((name) => [name, name])]);
  chooseBeside();
}

function chooseBeside() {
  offer($("show"), Object.keys({ ...FILTERS, ...(besideEval() && PAIRED_FILTERS) }).map((name) => [name, name]));
  filter();
}

function filter() {
  const before = matches[chosen]?.problem;
  const passes = FILTERS[$("show").value] ?? PAIRED_FILTERS[$("show").value];
  const group = $("group").value;
  const words = $("search").value.trim().toLowerCase();
  matches = shownEval().episodes.filter((episode) => {
    const beside = counterpart(episode);
    return passes(episode, beside)
      && (!group || problemOf(episode).groups.includes(group))
      && (!words || [episode, beside].some((each) => each && searchable(each).includes(words)));
  });
  $("count").textContent = `${matches.length.toLocaleString("en")} of ${shownEval().episodes.length.toLocaleString("en")}`;
  choose(Math.max(0, matches.findIndex((episode) => episode.problem === before)));
}

function choose(index, focus = false) {
  chosen = Math.max(0, Math.min(index, matches.length - 1));
  const start = chosen - (chosen % PAGE_SIZE);
  const page = matches.slice(start, start + PAGE_SIZE);
  $("list").replaceChildren(...page.map((episode, i) => listEntry(episode, start + i)));
  $("page").textContent = page.length ? `${start + 1} to ${start + page.length}` : "";
  $("previous").disabled = start === 0;
  $("next").disabled = start + PAGE_SIZE >= matches.length;
  $("previous").onclick = () => choose(start - PAGE_SIZE);
  $("next").onclick = () => choose(start + PAGE_SIZE);
  $("detail").replaceChildren(...(page.length ? detail(matches[chosen]) : [h("p", "quiet", "Nothing matches.")]));
  const current = $("list").querySelector("[aria-current=true]");
  if (focus) current?.focus();
  else if (current) $("list").scrollTop = current.offsetTop - $("list").clientHeight / 2;
}

function listEntry(episode, index) {
  const marks = [counterpart(episode), episode].filter(Boolean).map(({ verdict }) =>
    Object.assign(h("span", `mark ${verdict}`, MARKS[verdict]), { title: verdict }));
  const button = h("button", "", marks, h("span", "", problemOf(episode).question));
  button.setAttribute("aria-current", index === chosen);
  button.onclick = () => choose(index, true);
  return h("li", "", button);
}

function detail(episode) {
  const { id, question, hint, choices, answer, groups } = problemOf(episode);
  const beside = counterpart(episode);
  const options = choices.length || answer === null ? choices : [answer];
  const statement = h("div", "",
    h("small", "", [id, ...groups].join(" · ")),
    h("h3", "", question),
    hint !== "" && h("p", "quiet", hint),
    h("ul", "choices", options.map((text) => (text === answer ? h("li", "right", `✓ ${text}`) : h("li", "", text)))));
  const sides = [beside && side(besideEval(), beside, episode.pictures), side(shownEval(), episode, episode.pictures)];
  return [h("div", "problem", pictures(episode.pictures), statement), h("div", "sides", sides)];
}

// Several pictures of a problem are labelled with the marks by which its text names them.
function pictures(places) {
  if (places.length < 2) return places.map(picture);
  const figures = places.map((place, i) => h("figure", "", picture(place), h("figcaption", "", `<image ${i + 1}>`)));
  return h("div", "pictures", figures);
}

function picture(place) {
  const source = data.pictures[place];
  if (!source) return h("p", "quiet", "(The picture's file is missing.)");
  // Only very small pictures are stored as PNG.
  const className = source.startsWith("data:image/png") ? "picture tiny" : "picture";
  return Object.assign(h("img", className), { src: source, alt: "The picture" });
}

function side(evaluation, episode, picturesAbove) {
  const { verdict, reply, error, notes, heardBy } = episode;
  return h("div", `side ${verdict}`,
    h("h4", "", evaluation.label, h("b", "", `${MARKS[verdict]} ${verdict}`)),
    String(episode.pictures) !== String(picturesAbove) && pictures(episode.pictures),
    heardBy && network(episode),
    episode.turns.map((turn, i) => bubble(turn, heardBy?.[i])),
    (episode.votes ?? []).map(votes),
    notes && h("details", "", h("summary", "", "Notes"), h("pre", "", notes)),
    h("p", "reply", error ?? `Final answer: ${reply}`));
}

function bubble([speaker, text, places = [], thought = ""], listeners = []) {
  const { role, member, kind, sees } = data.speakers[speaker];
  const about = `${role === member ? "" : ` (${member})`} · ${kind}${listeners.length ? ` → ${listeners.join(", ")}` : ""}`;
  return h("div", `turn ${colourOf(member)}${sees ? " sees" : ""}`,
    h("small", "", h("b", "", role), about),
    places.length > 0 && h("div", "pictures", places.map(picture)),
    thought !== "" && h("details", "thought", h("summary", "", "Thought"), h("p", "quiet", thought)),
    text ? h("p", "", text) : h("p", "quiet", "(nothing)"));
}

function votes([name, counts, abstentions]) {
  const rows = abstentions ? [...counts, ["(abstained)", abstentions]] : counts;
  const total = rows.reduce((sum, [, count]) => sum + count, 0) || 1;
  return h("div", "votes", h("small", "", name), h("ul", "", rows.map(([option, count]) => {
    const bar = h("i");
    bar.style.width = `${(100 * count) / total}%`;
    return h("li", "", h("span", "", option), bar, h("b", "", String(count)));
  })));
}

// Roles on a ring, with an arrow from each speaker to each listener: thicker for more turns.
function network({ turns, heardBy }) {
  const speakers = turns.map(([speaker]) => data.speakers[speaker]);
  const members = new Map(speakers.map(({ role, member }) => [role, member]));
  const roles = [...members.keys()];
  const seat = (role) => {
    const angle = 2 * Math.PI * (roles.indexOf(role) / roles.length) + Math.PI / roles.length - Math.PI / 2;
    return [180 + 105 * Math.cos(angle), 85 + 62 * Math.sin(angle)];
  };
  const edge = (from, to) => {
    const count = heardBy.filter((listeners, i) => speakers[i].role === from && listeners.includes(to)).length;
    if (!count) return [];
    const [[x1, y1], [x2, y2]] = [seat(from), seat(to)];
    const length = Math.hypot(x2 - x1, y2 - y1);
    const [dx, dy] = [(x2 - x1) / length, (y2 - y1) / length];
    const at = (along, aside) => `${x1 + dx * along - dy * aside},${y1 + dy * along + dx * aside}`;
    return [
      svg("path", { class: "edge", "stroke-width": Math.min(3.5, 0.6 + count / 2), d: `M${at(11, 4)} L${at(length - 18, 4)}` },
        svg("title", {}, `${from} to ${to}: ${count}`)),
      svg("path", { d: `M${at(length - 11, 4)} L${at(length - 19, 0.5)} L${at(length - 19, 7.5)}Z` }),
    ];
  };
  const node = (role) => {
    const [x, y] = seat(role);
    return [
      svg("circle", { class: colourOf(members.get(role)), cx: x, cy: y, r: 7 }),
      svg("text", { x, y: y < 85 ? y - 12 : y + 20, "text-anchor": "middle" }, role),
    ];
  };
  return svg("svg", { class: "network", viewBox: "0 0 360 175", role: "img", "aria-label": "Who spoke to whom" },
    roles.flatMap((from) => roles.flatMap((to) => edge(from, to))), roles.flatMap(node));
}

$("eval").append(...data.tables.map((title, table) => {
  const options = data.evals.flatMap((each, i) => (each.table === table ? [new Option(each.label, i)] : []));
  return Object.assign(h("optgroup", "", options), { label: title });
}));
$("eval").value = Math.max(0, data.evals.findLastIndex((each) => each.table === 0 && !each.swapped));
$("eval").onchange = chooseEval;
$("beside").onchange = chooseBeside;
$("show").onchange = $("group").onchange = $("search").oninput = filter;
$("list").onkeydown = (event) => {
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (!step) return;
  event.preventDefault();
  choose(chosen + step, true);
};
chooseEval();
