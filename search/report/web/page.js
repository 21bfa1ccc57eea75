// The page as a whole: choosing a trial, and taking in a study's news without losing the reader's place.

const main = document.querySelector("main");
const sources = new Map([...main.children].map(section => [section.id, section.outerHTML])); // as they were written
const staleCharts = new Map(); // a chart's box → the chart that it has yet to show

let data; // from write_report in page.py
let liveFolder;
let hasHeardNews = false;
let chosen = null; // a trial's number

function start(firstData, folder, pollSeconds) {
  [data, liveFolder] = [firstData, folder];
  chosen = trialInAddress();
  main.addEventListener("click", ({ target }) => {
    if (target.closest("th")) sortBy(target.closest("th"));
    if (target.closest("tr[data-trial]")) choose(Number(target.closest("tr").dataset.trial), target.closest("td"));
  });
  main.addEventListener("input", applyFilter);
  addEventListener("keydown", ({ key }) => key === "Escape" && choose(null));
  addEventListener("hashchange", () => trialInAddress() !== null && choose(trialInAddress()));
  addEventListener("resize", fitTables);
  addEventListener("resize", drawChartsInView);
  addEventListener("scroll", drawChartsInView, { passive: true });
  addEventListener("beforeprint", () => [...staleCharts.keys()].forEach(drawStaleChart));
  show();
  if (/^(file|https?):$/.test(location.protocol)) poll(pollSeconds, 3);
}

// A page that was sent on without its folder never hears any news, and gives up after a few tries.
function poll(seconds, triesLeft) {
  keepingPlace(showState);
  if (!hasHeardNews && !triesLeft) return;
  load("news.js");
  setTimeout(poll, 1000 * seconds, seconds, Math.max(0, triesLeft - 1));
}

function trialInAddress() {
  const found = location.hash.match(/^#trial-(\d+)$/);
  return found ? Number(found[1]) : null;
}

// `clicked` stays in view, also where the panel lies over the page.
function choose(trial, clicked) {
  const affected = [chosen, trial];
  chosen = trial;
  showChosen();
  clicked?.scrollIntoView({ block: "nearest" });
  markStale(chart => affected.some(each => chosenSeries(chart, each).length));
  history.replaceState(null, "", trial === null ? location.href.split("#")[0] : `#trial-${trial}`);
}

function show() {
  const links = [...main.querySelectorAll("h2")].map(heading =>
    element("a", { href: `#${heading.parentNode.id}` }, heading.textContent),
  );
  const hint =
    "Point at a dot or a curve to see whose it is, and click it to follow that trial. " +
    "Drag to zoom in, and double-click to zoom out.";
  document.querySelector("nav").replaceChildren(...links, element("p", { className: "note" }, hint));
  document.title = `${main.querySelector("h1").textContent} · cdcls`;
  showState();
  main.querySelectorAll(".scroll").forEach(applySort);
  applyFilter();
  fitTables();
  showChosen();
  markStale(() => true);
}

function showState() {
  const readAt = new Date(1000 * data.news.readAt);
  document.getElementById("read-at").textContent = readAt.toLocaleString([], { dateStyle: "medium", timeStyle: "medium" });
  if (data.running) {
    const alive = Date.now() < 1000 * data.news.aliveUntil;
    const silent = "unfinished, and silent since this was written (ask cdcls status)";
    document.getElementById("state").textContent = alive ? "in progress" : silent;
  }
}

function showChosen() {
  showTrial(document.getElementById("trial"), data.trials.cards[chosen], data.trials.fixed, () => choose(null));
  main.querySelector("tr.chosen")?.classList.remove("chosen");
  main.querySelector(`tr[data-trial="${chosen}"]`)?.classList.add("chosen");
}

// Charts are drawn when they come near the window, so that a page of a thousand trials answers at once.
function markStale(isAffected) {
  for (const [name, charts] of Object.entries(data.charts)) {
    charts.forEach((chart, index) => {
      if (isAffected(chart)) staleCharts.set(document.getElementById(`${name}-chart-${index}`), chart);
    });
  }
  requestAnimationFrame(drawChartsInView);
}

function drawChartsInView() {
  for (const box of staleCharts.keys()) {
    const { top, bottom } = box.getBoundingClientRect();
    if (bottom > -200 && top < innerHeight + 200) drawStaleChart(box);
  }
}

function drawStaleChart(box) {
  drawChart(box, staleCharts.get(box), data.trials.cards, chosen, trial => choose(trial, box));
  staleCharts.delete(box);
}

// A page that was opened as a file may not fetch its neighbours, but it may run them.
function load(name) {
  const script = element("script", { src: `${liveFolder}${name}?${performance.now()}` });
  script.onload = script.onerror = () => script.remove();
  document.head.append(script);
}

// Another study's news is for this page if that study took its folder. A copy under another name stays as it is.
function isForThisPage(news) {
  const name = decodeURIComponent(location.pathname).replace(/\.html?$/i, "");
  const ownsFolder = `${name}/live/`.endsWith(`/${decodeURIComponent(liveFolder)}`);
  return news.study === data.news.study || (ownsFolder && news.readAt > data.news.readAt);
}

// Called by live/news.js.
function onNews(news) {
  if (!isForThisPage(news)) return;
  hasHeardNews = true;
  if (news.study === data.news.study) data.news.aliveUntil = news.aliveUntil;
  keepingPlace(showState);
  if (news.readAt > data.news.readAt) load("content.js");
}

// Called by live/content.js.
function onContent(html, newData) {
  if (!isForThisPage(newData.news) || newData.news.readAt <= data.news.readAt) return;
  if (newData.news.study !== data.news.study) choose(null);
  const scrolled = [...main.querySelectorAll(".scroll")].map(box => [box.id, box.scrollLeft]);
  data = newData;
  staleCharts.clear();
  keepingPlace(() => {
    replaceSections(element("template", { innerHTML: html }).content);
    show();
  });
  for (const [id, left] of scrolled) document.getElementById(id)?.scrollTo({ left });
}

// Make a change, and scroll so that the first section in view stays where it was.
function keepingPlace(change) {
  const places = scrollY > 0 ? [...main.children].map(section => [section.id, section.getBoundingClientRect()]) : [];
  change();
  const [id, before] = places.find(([id, { bottom }]) => bottom > 0 && document.getElementById(id)) ?? [];
  const moved = id ? document.getElementById(id).getBoundingClientRect().top - before.top : 0;
  if (moved) scrollBy(0, moved);
}

// Sections that did not change stay as they are. A changed one takes over its open parts and its drawn charts.
function replaceSections(fresh) {
  const drawn = [...main.querySelectorAll(".chart")];
  const sections = [...fresh.children].map(section => {
    const old = document.getElementById(section.id);
    if (old && sources.get(section.id) === section.outerHTML) return old;
    sources.set(section.id, section.outerHTML);
    for (const details of section.querySelectorAll("details")) details.open = document.getElementById(details.id)?.open;
    for (const box of section.querySelectorAll(".chart")) {
      const oldBox = document.getElementById(box.id);
      if (oldBox?.style.height === box.style.height) box.replaceWith(oldBox);
    }
    return section;
  });
  for (const old of [...main.children]) if (!sections.includes(old)) old.remove();
  sections.forEach((section, index) => {
    if (main.children[index] !== section) main.insertBefore(section, main.children[index] ?? null);
  });
  for (const box of drawn) if (!box.isConnected) Plotly.purge(box);
}
