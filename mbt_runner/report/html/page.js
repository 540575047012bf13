// The trace browser. All that comes from a model or a user goes into the page as text, never as markup.
const RIGHT = 1, LOST = 2, DEGENERATE = 4, UNKNOWN = 8;
const MOST_COLUMNS = 6;
const byId = (id) => document.getElementById(id);
const number = (value) => value.toLocaleString("en");

function make(tag, className, ...children) {
  const element = document.createElement(tag);
  element.className = className;
  for (const child of children) if (child) element.append(child);
  return element;
}

async function unpack(id) {
  const bytes = Uint8Array.from(atob(byId(id).textContent), (character) => character.charCodeAt(0));
  return new Response(new Response(bytes).body.pipeThrough(new DecompressionStream("deflate"))).json();
}

let dataset, shown = [], turn = 0;
const flag = (row, place) => dataset.flags[row].charCodeAt(place) - "a".charCodeAt(0);
const nameOf = (row) => `${row.scale} ${row.method}`;
const beats = (one, other, place) => flag(one, place) & RIGHT && !(flag(other, place) & (RIGHT | UNKNOWN));
const FILTERS = {
  all: () => true,
  lost: (place) => shown.some((row) => flag(row, place) & LOST),
  degenerate: (place) => shown.some((row) => flag(row, place) & DEGENERATE),
  a: (place) => beats(shown[0], shown[1] ?? shown[0], place),
  b: (place) => beats(shown[1] ?? shown[0], shown[0], place),
};

async function openDataset() {
  const before = shown.map((row) => nameOf(dataset.rows[row])), chosen = byId("dataset").value;
  dataset = { ...(await unpack(`dataset-${chosen}`)), number: chosen };
  shown = before.map((name) => dataset.rows.findIndex((row) => nameOf(row) === name));
  if (!shown.length || shown.includes(-1)) {
    shown = [...new Set([0, dataset.rows.findLastIndex((row) => row.scale === dataset.rows[0].scale)])];
  }
  listQuestions();
}

function countText(filter, listed) {
  const total = dataset.flags[0].length, held = dataset.questions.length;
  let matching = 0;
  for (let place = 0; place < total; place++) matching += Boolean(FILTERS[filter](place));
  const parts = [filter === "all" ? `${number(total)} questions.` : `${number(matching)} of ${number(total)} questions match.`];
  if (held < total) parts.push(`This file holds a sample of ${number(held)}, in which failures are over-represented.`);
  if (listed < (filter === "all" ? held : matching)) parts.push(`Listed: ${number(listed)}.`);
  if (filter === "lost") {
    const byText = shown.some((row) => dataset.rows[row].had === "text");
    const how = byText ? "its text holds the gold answer (yes/no questions are left out)" : "a judge found the answer in it";
    parts.push(`A method below was wrong, though ${how}.`);
  }
  if (filter === "degenerate") parts.push("A method below hit its token cap with no answer.");
  return parts.join(" ");
}

function listQuestions() {
  const filter = byId("filter").value, words = byId("search").value.trim().toLowerCase(), list = byId("questions");
  const found = dataset.questions.filter(
    ([place, text, id]) => FILTERS[filter](place) && `${text} ${id}`.toLowerCase().includes(words),
  );
  const chosen = list.value;
  list.replaceChildren(...found.map(([place, text]) => new Option(text, place)));
  list.value = chosen;
  list.selectedIndex = Math.max(list.selectedIndex, 0);
  list.hidden = !found.length;
  byId("count").textContent = countText(filter, found.length);
  byId("more").hidden = shown.length >= Math.min(MOST_COLUMNS, dataset.rows.length);
  showQuestion();
}

function chooser(column) {
  const select = make("select", "", ...dataset.rows.map((row, index) => new Option(nameOf(row), index)));
  const letter = "ABCDEF"[column], remove = column > 1 && make("button", "", "×");
  select.value = shown[column];
  select.ariaLabel = `Method ${letter}`;
  select.onchange = () => { shown[column] = Number(select.value); listQuestions(); };
  if (remove) {
    remove.ariaLabel = `Remove method ${letter}`;
    remove.onclick = () => { shown.splice(column, 1); listQuestions(); };
  }
  return make("div", "", letter, select, remove);
}

function badges(row, place, output) {
  const own = flag(row, place), how = dataset.rows[row].right === "judge" ? "the judge" : "exact match";
  const verdict = own & RIGHT ? "right" : "wrong";
  return [
    own & UNKNOWN ? make("span", "badge", output.error ?? "not judged") : make("span", `badge ${verdict}`, `${verdict}, by ${how}`),
    own & LOST && make("span", "badge lost", "had the answer"),
    own & DEGENERATE ? make("span", "badge lost", "degenerate") : output.cut_off && make("span", "badge", "cut off"),
    make("span", "note", `${number(output.tokens)} tokens`, output.level !== null && `, level ${output.level}`),
  ];
}

function trace(output) {
  const element = make("div", "trace", !output.paragraphs.length && make("p", "note", "No reasoning."));
  output.paragraphs.forEach((text, index) => {
    const paragraph = make("p", output.labels?.[index] ?? "", text);
    paragraph.title = paragraph.className;
    element.append(paragraph);
    if (index + 1 === output.reached) {
      element.append(make("div", "reached", output.labels ? "↑ The answer is reached" : "↑ The answer is first mentioned"));
    }
  });
  return element;
}

// A long trace scrolls, so this bar shows all of it at once.
function outline(output) {
  const parts = output.paragraphs.flatMap((text, index) => {
    const part = make("span", output.labels[index]);
    part.style.flex = text.length;
    return index + 1 === output.reached ? [part, make("span", "mark")] : [part];
  });
  const bar = make("div", "outline", ...parts);
  bar.title = "The whole trace, and where it reaches the answer";
  return bar;
}

function heading(question) {
  const passages = question.passages.map((p) => make("p", "", p.title && make("b", "", `${p.title}. `), p.text));
  const aliases = question.aliases.length && ` (also: ${question.aliases.join("; ")})`;
  return [
    make("h3", "", question.question),
    make("p", "", "Gold: ", make("b", "", question.answer), make("span", "note", aliases, `  ·  id ${question.id}`)),
    ...(passages.length ? [make("details", "", make("summary", "", `Passages (${passages.length})`), ...passages)] : []),
  ];
}

async function showQuestion() {
  const place = byId("questions").value, mine = ++turn;
  const question = place && (await unpack(`question-${dataset.number}-${place}`));
  if (mine !== turn) return;
  const columns = shown.map((row, column) => {
    if (!question) return make("article", "", make("header", "", chooser(column)));
    const output = question.outputs[row];
    const header = make("header", "", chooser(column), make("div", "", ...badges(row, Number(place), output)));
    const ending = make("footer", "", output.final, !output.prediction && make("div", "note", "No answer."));
    return make("article", "", header, output.labels && outline(output), trace(output), ending);
  });
  const focused = document.activeElement.ariaLabel;
  byId("question").replaceChildren(...(question ? heading(question) : [make("p", "note", "No question to show.")]));
  byId("columns").replaceChildren(...columns);
  [...byId("columns").querySelectorAll("select")].find((select) => select.ariaLabel === focused)?.focus();
  byId("key").hidden = !question || !shown.some((row) => question.outputs[row].labels);
  byId("no-key").hidden = dataset.rows.some((row) => row.is_labelled);
}

const names = await unpack("datasets");
if (names.length) {
  byId("dataset").append(...names.map((name, index) => new Option(name, index)));
  byId("dataset").onchange = openDataset;
  byId("filter").onchange = byId("search").oninput = listQuestions;
  byId("questions").onchange = showQuestion;
  byId("more").onclick = () => {
    shown.push(dataset.rows.findIndex((_, row) => !shown.includes(row)));
    listQuestions();
  };
  await openDataset();
  byId("browser").hidden = false;
  byId("no-traces").hidden = true;
}
