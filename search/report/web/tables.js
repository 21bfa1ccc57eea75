// Sorting any table, and filtering the one of all trials.

const sortOrders = new Map(); // a table's box's id → its column's heading, and 1 or -1
const collator = new Intl.Collator(undefined, { numeric: true });

// The number in a cell, without its interval. NaN for text.
const numberIn = text => (text ? Number(text.split(" (")[0].replace("−", "-")) : NaN);

function compareCells(a, b) {
  const [x, y] = [numberIn(a), numberIn(b)];
  return isNaN(x) || isNaN(y) ? isNaN(x) - isNaN(y) || collator.compare(a, b) : x - y;
}

// A name for a column that outlasts an update, which may add columns. Shots repeat, so it counts its namesakes.
function columnKey(heading) {
  const namesakes = [...heading.parentNode.children].filter(other => other.textContent === heading.textContent);
  return `${namesakes.indexOf(heading)} ${heading.textContent}`;
}

function sortBy(heading) {
  const box = heading.closest(".scroll");
  sortOrders.set(box.id, [columnKey(heading), heading.ariaSort === "descending" ? 1 : -1]);
  applySort(box);
}

function applySort(box) {
  const [key, sign] = sortOrders.get(box.id) ?? [];
  const headings = [...box.querySelectorAll("th")];
  const column = headings.map(columnKey).indexOf(key);
  if (column < 0) return;
  for (const heading of headings) heading.ariaSort = null;
  headings[column].ariaSort = sign > 0 ? "ascending" : "descending";
  const body = box.querySelector("tbody");
  const rows = [...body.rows].map(row => [row.cells[column].textContent, row]);
  rows.sort(([a], [b]) => !a - !b || sign * compareCells(a, b)); // empty cells go last either way
  body.replaceChildren();
  body.append(...rows.map(([, row]) => row));
}

const OPERATORS = {
  "=": (cell, value) => cell === value || numberIn(cell) === numberIn(value),
  "!=": (cell, value) => !OPERATORS["="](cell, value),
  "<": (cell, value) => numberIn(cell) < numberIn(value),
  "<=": (cell, value) => numberIn(cell) <= numberIn(value),
  ">": (cell, value) => numberIn(cell) > numberIn(value),
  ">=": (cell, value) => numberIn(cell) >= numberIn(value),
};
const SPELLINGS = { "==": "=", "<>": "!=", "≠": "!=", "≤": "<=", "≥": ">=", "=<": "<=", "=>": ">=" };
// A word, or a column with an operator and a value. What stands in quotes is taken as it is.
const TERM = /("[^"]*"?|'[^']*'?|[^\s<>=!≠≤≥]*)(?:\s*([<>=!≠≤≥]+)\s*("[^"]*"?|'[^']*'?|\S*))?/g;
const unquoted = (text = "") => text.replace(/^(["'])(.*?)\1?$/, "$2");

// One term of the filter, as a test of a row's cells. Throws if it cannot be understood.
function toTest([term, left, typed, right], headings) {
  const [name, value, operator] = [unquoted(left), unquoted(right), SPELLINGS[typed] ?? typed];
  if (["or", "||"].includes(term)) throw new Error(`A row has to meet every term, so “${term}” cannot be used.`);
  if (!operator) return cells => cells.some(cell => cell.includes(name));
  const column = headings.findIndex(each => [each.textContent, each.title].some(own => own && own.toLowerCase() === name));
  if (column < 0) {
    throw new Error(`No column is called “${name}”. Choose from: ${headings.map(each => each.textContent).join(", ")}.`);
  }
  if (!(operator in OPERATORS)) throw new Error(`“${typed}” is no test. Use one of ${Object.keys(OPERATORS).join(" ")}`);
  if (!right) return () => true; // it is still being typed
  if (/[<>]/.test(operator) && isNaN(numberIn(value))) throw new Error(`“${value}” is no number. Write it as in 88.5.`);
  return cells => OPERATORS[operator](cells[column], value);
}

function applyFilter() {
  const table = document.querySelector("#trials table");
  const count = document.getElementById("filter-count");
  const query = document.getElementById("filter").value.toLowerCase().replace(/[“”„]/g, '"').replace(/[‘’]/g, "'");
  const terms = [...query.matchAll(TERM)].filter(([term]) => !["", "and", "&&"].includes(term));
  let tests;
  try {
    tests = terms.map(term => toTest(term, [...table.querySelectorAll("th")]));
  } catch (error) {
    count.textContent = error.message;
    return;
  }
  const rows = [...table.tBodies[0].rows];
  const texts = rows.map(row => [...row.cells].map(cell => cell.textContent.toLowerCase()));
  rows.forEach((row, index) => (row.hidden = !tests.every(test => test(texts[index]))));
  const unmet = terms.find((_, index) => !texts.some(tests[index]));
  const reason = unmet ? `: no trial has ${unmet[0].trim()}` : "";
  count.textContent = `${rows.filter(row => !row.hidden).length} of ${rows.length} shown${reason}`;
}

function fitTables() {
  const boxes = [...document.querySelectorAll(".scroll")];
  const fit = boxes.map(box => box.clientWidth > 0 && box.firstElementChild.offsetWidth <= box.clientWidth);
  boxes.forEach((box, index) => box.classList.toggle("fits", fit[index]));
}
