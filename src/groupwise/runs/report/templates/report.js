// The report's two browsers, and its refreshing. browser.py makes the data.
// A user's or a model's text only ever enters the page as a text node.
"use strict";

const byId = (id) => document.getElementById(id);
const source = byId("data").textContent;
const data = JSON.parse(source);

const FIRST_ROWS = { values: 8, problems: 8, groups: 12 };
const MORE_ROWS = 50;
const MOST_ROWS_RESTORED = 2000;

// ---- What a reload keeps

const STORAGE_KEY = `groupwise ${location.pathname}`;

function savedPlace() {
  if (performance.getEntriesByType("navigation")[0]?.type !== "reload") return null;
  try {
    return JSON.parse(sessionStorage.getItem(STORAGE_KEY));
  } catch {
    return null; // A sandboxed frame has no storage.
  }
}

const place = savedPlace();
/** How many rows each list shows, and the breakdown's row that the reader chose. */
const state = place?.state ?? { rows: { ...FIRST_ROWS }, value: null };
const opened = new Set(place?.opened);
/** The ids that the reader had in view or open, which the lists show even if new rows precede them. */
const pinned = new Set(place ? [place.anchor?.id, ...place.opened] : []);

function savePlace() {
  const all = (selector) => [...document.querySelectorAll(selector)];
  const inView = (node) => node.getBoundingClientRect().top >= 0 || node.getBoundingClientRect().bottom > innerHeight;
  const anchor = all("h2[id], details[id], tr[id]").find((node) => node.offsetHeight && inView(node));
  const focus = document.activeElement;
  const saved = {
    state,
    opened: all("details[open]").map((node) => node.id),
    controls: all("input, select").map((c) => [c.id, c.type === "checkbox" ? c.checked : c.value]),
    anchor: scrollY && anchor ? { id: anchor.id, top: anchor.getBoundingClientRect().top } : null,
    scrollY,
    focus: { id: focus.id, caret: focus.selectionStart },
  };
  try {
    sessionStorage.setItem(STORAGE_KEY, JSON.stringify(saved));
  } catch {
    // As above.
  }
}

function restoreControls() {
  for (const [id, value] of place?.controls ?? []) {
    const control = byId(id);
    if (control?.type === "checkbox") control.checked = value;
    else if (control && (!control.options || [...control.options].some((o) => o.value === value))) control.value = value;
  }
}

function restoreScroll() {
  for (const id of opened) byId(id)?.setAttribute("open", "");
  const focus = byId(place.focus.id);
  focus?.focus({ preventScroll: true });
  if (focus?.type === "search") focus.setSelectionRange(place.focus.caret, place.focus.caret);
  const anchor = place.anchor && byId(place.anchor.id);
  if (anchor) scrollBy(0, anchor.getBoundingClientRect().top - place.anchor.top);
  else scrollTo(0, place.scrollY);
}

// ---- Building the page

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.flat().filter((child) => child || child === 0));
  return node;
}

const tableRow = (tag, cells, properties) => element("tr", properties, cells.map((cell) => element(tag, {}, cell)));
const note = (text) => element("span", { className: "note" }, text);
const badge = (text, isGood) => element("b", { className: isGood ? "badge up" : "badge down" }, text);
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const number = (value) => (value === null ? "" : String(Number(value.toPrecision(3))));

function mean(values) {
  const known = values.filter((value) => value !== null);
  return known.length ? known.reduce((sum, value) => sum + value) / known.length : null;
}

/** Sorts by a number, lowest first. Items that have none come last. */
const sortedBy = (items, key) => items.toSorted((a, b) => (key(a) ?? Infinity) - (key(b) ?? Infinity) || 0);

/** The search box's text as a pattern in either case, or null if the box is empty. */
function searchPattern(id) {
  const text = byId(id).value.trim();
  return text ? new RegExp(`(${text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")})`, "iu") : null;
}

const mentions = (pattern, prompt, replies) => !pattern || pattern.test(prompt) || replies.some(([text]) => pattern.test(text));

function textBlock(text, pattern) {
  const parts = pattern ? text.split(pattern) : [text];
  return element("pre", {}, parts.map((part, index) => (index % 2 ? element("mark", {}, part) : part)));
}

/** A page holds only so many thumbnails. Any other image is shown by its name. */
function pictures(images) {
  function figure([digest, name]) {
    const src = Object.hasOwn(data.thumbnails, digest) && data.thumbnails[digest];
    const caption = element("figcaption", {}, `Image ${name}`, !src && " (not in this page)");
    return element("figure", {}, src && element("img", { src, alt: `Image ${name}` }), caption);
  }
  return images && element("div", { className: "pictures" }, images.map(figure));
}

function reply([text, facts, correct, , images], pattern) {
  const verdict = correct !== null && badge(correct ? "Right" : "Wrong", correct);
  return element("div", { className: "reply" }, textBlock(text, pattern), pictures(images), verdict, note(facts));
}

/** Returns the first rows of a list, and updates its button for more. */
function firstRows(list, items, idOf = () => null) {
  const lastPinned = pinned.size ? items.slice(0, MOST_ROWS_RESTORED).findLastIndex((item) => pinned.has(idOf(item))) : -1;
  if (lastPinned >= state.rows[list]) state.rows[list] = lastPinned + FIRST_ROWS[list];
  const rest = items.length - state.rows[list];
  Object.assign(byId(`more-${list}`), { hidden: rest <= 0, textContent: `Show more (${rest.toLocaleString("en")} left)` });
  return items.slice(0, state.rows[list]);
}

// ---- Held-out problems

const view = () => data.views[byId("view").selectedIndex];
const change = (problem) => (problem.score === null || problem.scoreBefore === null ? null : problem.score - problem.scoreBefore);
const isWrong = (problem) => problem.score !== null && problem.score < 1;
/** The chosen column's value for each problem. */
const columnValues = () => view().columns[byId("column").selectedIndex]?.[1] ?? [];

const OUTCOMES = {
  wrong: { label: "Still wrong", test: isWrong, key: change },
  lowest: { label: "Lowest score first", test: () => true, key: (problem) => problem.score },
  lost: { label: "Lost: worse than before", test: (problem) => change(problem) < 0, key: change },
  gained: { label: "Gained: better than before", test: (problem) => change(problem) > 0, key: (problem) => -change(problem) },
  all: { label: "All", test: () => true, key: () => 0 },
};

function chooseView() {
  const { metric, problems, columns, headline, note: remark } = view();
  const outcomes = [metric === "accuracy" ? "wrong" : "lowest"];
  if (problems.some((problem) => change(problem) !== null)) outcomes.push("lost", "gained");
  byId("outcome").replaceChildren(...[...outcomes, "all"].map((name) => new Option(OUTCOMES[name].label, name)));
  byId("column").replaceChildren(...columns.map(([name]) => new Option(name, name)));
  byId("headline").textContent = headline;
  byId("view-note").textContent = remark;
}

function showBreakdown() {
  const { metric, problems, labels } = view();
  const isAccuracy = metric === "accuracy";
  const values = columnValues();
  const rows = [...Map.groupBy(problems, (_, index) => values[index])].map(([value, members]) => ({
    value,
    size: members.length,
    before: mean(members.map((problem) => problem.scoreBefore)),
    after: mean(members.map((problem) => problem.score)),
    wrong: members.filter(isWrong).length,
    lost: members.filter((problem) => change(problem) < 0).length,
  }));
  const byScore = sortedBy(rows, (row) => row.after);
  const worstFirst = isAccuracy ? sortedBy(byScore, (row) => -row.wrong) : byScore;
  const hasBefore = rows.some((row) => row.before !== null);

  function score(value) {
    if (!isAccuracy || value === null) return number(value);
    return [element("meter", { value }), ` ${Math.round(100 * value)}%`];
  }
  function chooser({ value }) {
    function onclick() {
      state.value = state.value === value ? null : value;
      state.rows.problems = FIRST_ROWS.problems;
      showHeldOut();
      byId("replies").scrollIntoView({ block: "nearest" });
    }
    return element("button", { className: "link", ariaPressed: String(state.value === value), onclick }, value);
  }
  const measure = isAccuracy ? "right" : metric;
  const columns = [
    [byId("column").value, chooser],
    ["Problems", (row) => row.size],
    isAccuracy && ["Still wrong", (row) => row.wrong],
    hasBefore && ["Lost", (row) => row.lost],
    hasBefore && [`${labels[0]}: ${measure}`, (row) => score(row.before)],
    [`${labels[1]}: ${measure}`, (row) => score(row.after)],
  ].filter(Boolean);
  byId("breakdown").replaceChildren(
    tableRow("th", columns.map(([title]) => title)),
    ...firstRows("values", worstFirst).map((row) => tableRow("td", columns.map(([, cell]) => cell(row)))),
  );
}

function showProblems() {
  const { problems, labels } = view();
  const { test, key } = OUTCOMES[byId("outcome").value];
  const [pattern, values] = [searchPattern("problem-search"), columnValues()];
  const matches = problems.filter(
    (problem, index) =>
      test(problem) &&
      (state.value === null || values[index] === state.value) &&
      mentions(pattern, problem.prompt, [...problem.before, ...problem.after]),
  );
  const hasBefore = problems.some((problem) => problem.before.length);
  const sides = hasBefore ? ["before", "after"] : ["after"];
  const idOf = (problem) => `problem-${problem.id}`;

  function row(problem) {
    const moved = change(problem) ? badge(change(problem) > 0 ? "Gained" : "Lost", change(problem) > 0) : null;
    const replies = sides.map((side) => problem[side].map((each) => reply(each, pattern)));
    const gold = problem.gold && note(`Gold answer: ${problem.gold}`);
    return tableRow("td", [[pictures(problem.images), textBlock(problem.prompt, pattern), moved, gold], ...replies], { id: idOf(problem) });
  }
  byId("problems").replaceChildren(
    tableRow("th", ["Problem", ...labels.slice(-sides.length)]),
    ...firstRows("problems", sortedBy(matches, key), idOf).map(row),
  );
  byId("problem-count").textContent = counted(matches.length, "problem");
  byId("chosen-value").hidden = state.value === null;
  byId("chosen-value").textContent = `${byId("column").value}: ${state.value} ✕`;
}

function showHeldOut() {
  showBreakdown();
  showProblems();
}

// ---- Training groups

const marks = (group) => group.replies.map(([, , correct]) => correct);

const KINDS = {
  all: () => true,
  varied: (group) => !group.flat,
  flat: (group) => group.flat,
  someWrong: (group) => marks(group).includes(0),
  allWrong: (group) => marks(group).includes(0) && !marks(group).includes(1),
  cut: (group) => group.cut,
};
const ORDERS = {
  latest: (group) => -group.step,
  earliest: (group) => group.step,
  lowest: (group) => group.reward,
  highest: (group) => group.reward && -group.reward,
  longest: (group) => -group.tokens,
};

const groupId = (group) => `group-${byId("run").value}-${group.step}-${group.number}`;

function groupDetails(group, pattern) {
  const judged = marks(group).filter((mark) => mark !== null);
  const facts = [
    group.reward === null ? "not graded" : `reward ${number(group.reward)}`,
    judged.length && `${judged.filter(Boolean).length} of ${judged.length} right`,
    group.cut && `${group.cut} cut off`,
    group.flat && "flat",
    group.task,
  ];
  const title = `Step ${group.step}, group ${group.number}`;
  const summary = element("summary", {}, note(title), element("bdi", {}, group.prompt.slice(0, 300)), note(facts.filter(Boolean).join(" · ")));
  const details = element("details", { className: "group", id: groupId(group), open: opened.has(groupId(group)) }, summary);

  function row(each) {
    const advantage = each[3];
    const className = advantage ? `advantage ${advantage > 0 ? "up" : "down"}` : "advantage";
    const shown = advantage === null ? "not logged" : (advantage < 0 ? "" : "+") + advantage.toFixed(2);
    return element("tr", {}, element("td", { className }, shown), element("td", {}, reply(each, pattern)));
  }
  const replies = element("table", {}, tableRow("th", ["Advantage", "Reply"]), group.replies.map(row));
  details.append(pictures(group.images) ?? "", textBlock(group.prompt, pattern), replies);
  details.ontoggle = () => opened[details.open ? "add" : "delete"](details.id);
  return details;
}

function showGroups() {
  const groups = data.groups[byId("run").value];
  const [step, pattern, isOfKind] = [byId("step").valueAsNumber, searchPattern("group-search"), KINDS[byId("kind").value]];
  const ofStep = Number.isNaN(step) ? groups : groups.filter((group) => group.step === step);
  const matches = ofStep.filter((group) => isOfKind(group) && mentions(pattern, group.prompt, group.replies));
  const shown = firstRows("groups", sortedBy(matches, ORDERS[byId("order").value]), groupId);
  byId("group-list").replaceChildren(...shown.map((group) => groupDetails(group, pattern)));
  byId("group-count").textContent = counted(matches.length, "group");
  if (groups.length && !ofStep.length) {
    const [nearest] = sortedBy(groups, (group) => Math.abs(group.step - step));
    byId("group-count").textContent = `This page has no groups of step ${step}. The nearest is step ${nearest.step}.`;
  }
}

// ---- Refreshing

const SECONDS_BETWEEN_RELOADS = 10 + source.length / 500_000; // A large page is slower to load.
const SECONDS_IDLE = 5;
const SECONDS_UNTIL_ABANDONED = 86_400; // A run that is killed cannot write that it has ended.

function keepFresh() {
  let due = Date.now() + 1000 * SECONDS_BETWEEN_RELOADS;
  for (const event of ["keydown", "pointerdown", "pointermove", "input", "wheel"]) {
    addEventListener(event, () => (due = Math.max(due, Date.now() + 1000 * SECONDS_IDLE)), { passive: true });
  }
  function tick() {
    const age = Math.max(0, Date.now() / 1000 - data.written);
    const ago = age < 120 ? counted(Math.round(age), "second") : counted(Math.round(age / 60), "minute");
    byId("age").textContent = `Written ${ago} ago.${age > 3600 ? " The run may have been killed." : ""}`;
    // A reload would lose a selection, or the place within a long reply.
    const isReading = !getSelection().isCollapsed || [...document.querySelectorAll("pre:hover")].some((pre) => pre.scrollTop);
    if (Date.now() >= due && byId("refresh").checked && !document.hidden && !isReading && age < SECONDS_UNTIL_ABANDONED) {
      due = Infinity;
      location.reload();
    }
  }
  tick();
  setInterval(tick, 1000);
}

// ---- Start

function wire(browser, lists, show) {
  byId(browser).addEventListener("input", ({ target }) => {
    if (target.id === "view") chooseView();
    if (["view", "column"].includes(target.id)) state.value = null;
    for (const list of lists) state.rows[list] = FIRST_ROWS[list];
    show();
  });
  for (const list of lists) {
    byId(`more-${list}`).onclick = () => {
      state.rows[list] += MORE_ROWS;
      show();
    };
  }
  show();
}

for (const verdict of document.querySelectorAll(".verdict")) {
  const [, lead, rest] = verdict.textContent.match(/^(.*?[:.])( .*|)$/s) ?? [];
  if (lead) verdict.replaceChildren(element("b", {}, lead), rest);
}
restoreControls();
if (byId("held-out-browser")) {
  chooseView();
  restoreControls(); // Some have their choices only now.
  wire("held-out-browser", ["values", "problems"], showHeldOut);
  byId("chosen-value").onclick = () => {
    state.value = null;
    showHeldOut();
  };
}
if (byId("group-browser")) wire("group-browser", ["groups"], showGroups);
pinned.clear();

for (const link of document.querySelectorAll("nav a")) {
  link.onclick = (event) => {
    event.preventDefault(); // In a notebook's frame, the link would lead to the notebook's address.
    byId(link.hash.slice(1)).scrollIntoView();
  };
}
history.scrollRestoration = "manual";
if (place) restoreScroll();
addEventListener("pagehide", savePlace);
if (byId("refresh")) keepFresh();
