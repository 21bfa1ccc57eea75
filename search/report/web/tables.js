// Sorting any table, and filtering the one of all trials.

const sortOrders = new Map(); // a table's box's id → its column's heading, and 1 or -1
const collator = new Intl.Collator(undefined, { numeric: true });

// The number in a cell, without its ± part. NaN for text.
const numberIn = text => (text ? Number(text.split(" ±")[0].replace("−", "-")) : NaN);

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

// One term of the filter, as a test of a row's cells. Throws if it names a column that the table lacks.
function toTest(term, headings) {
  const [, name, operator, value] = term.match(/^(.+?)(<=|>=|!=|<|>|=)(.*)$/) ?? [];
  if (!operator) return cells => cells.some(cell => cell.includes(term));
  const column = headings.findIndex(each => [each.textContent, each.title].some(own => own.toLowerCase() === name));
  if (column < 0) {
    throw new Error(`No column is called “${name}”. Choose from: ${headings.map(each => each.textContent).join(", ")}.`);
  }
  if (!value) return () => true; // it is still being typed
  const equals = cell => cell === value || numberIn(cell) === numberIn(value);
  const holds = {
    "=": equals,
    "!=": cell => !equals(cell),
    "<": cell => numberIn(cell) < numberIn(value),
    "<=": cell => numberIn(cell) <= numberIn(value),
    ">": cell => numberIn(cell) > numberIn(value),
    ">=": cell => numberIn(cell) >= numberIn(value),
  }[operator];
  return cells => holds(cells[column]);
}

function applyFilter() {
  const table = document.querySelector("#trials table");
  const count = document.getElementById("filter-count");
  const query = document.getElementById("filter").value.toLowerCase().replace(/\s*(<=|>=|!=|<|>|=)\s*/g, "$1");
  const terms = (query.match(/(?:"[^"]*"?|[^\s"])+/g) ?? []).map(term => term.replaceAll('"', ""));
  let tests;
  try {
    tests = terms.map(term => toTest(term, [...table.querySelectorAll("th")]));
  } catch (error) {
    count.textContent = error.message;
    return;
  }
  const rows = [...table.tBodies[0].rows];
  for (const row of rows) {
    const cells = [...row.cells].map(cell => cell.textContent.toLowerCase());
    row.hidden = !tests.every(test => test(cells));
  }
  count.textContent = `${rows.filter(row => !row.hidden).length} of ${rows.length} shown`;
}

function fitTables() {
  const boxes = [...document.querySelectorAll(".scroll")];
  const fit = boxes.map(box => box.clientWidth > 0 && box.firstElementChild.offsetWidth <= box.clientWidth);
  boxes.forEach((box, index) => box.classList.toggle("fits", fit[index]));
}
