// The panel of the chosen trial: its fate, its curves, its settings, and the command that exports it.

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function settingsTable(pairs) {
  const rows = pairs.map(pair => element("tr", {}, ...pair.map(text => element("td", {}, text))));
  return element("table", {}, element("tbody", {}, ...rows));
}

function curveChart(x, y) {
  const points = y.map((value, i) => ({ x: [x[i]], y: [value], trial: null, text: `epoch ${x[i]}: ${value}` }));
  const style = { colour: CHOSEN, label: "", weight: 1, opacity: 1 };
  const every = Math.ceil(x.length / 6);
  return {
    x: { title: "epoch", ticks: x.filter((_, i) => (x.length - 1 - i) % every === 0).map(at => [at, `${at}`]) },
    y: { title: "" },
    series: [
      { ...style, mark: "line", points: [{ x, y, trial: null, text: "" }] },
      { ...style, mark: "dots", points, weight: x.length > 20 ? 0.4 : 1 },
    ],
  };
}

function showTrial(panel, card, fixed, onClose) {
  const othersOpen = panel.querySelector("details")?.open ?? false;
  const scrolled = [panel, panel.parentNode].map(box => [box, box.scrollTop]);
  for (const box of panel.querySelectorAll(".chart")) Plotly.purge(box);
  panel.hidden = !card;
  if (!card) return panel.replaceChildren();

  const own = new Set(card.settings.map(([name]) => name));
  const others = settingsTable(fixed.filter(([name]) => !own.has(name)));
  const curves = card.curves.filter(([, epochs]) => epochs.some(epoch => epoch > 0));
  const boxes = curves.map(() => element("div", { className: "chart" }));
  const [purpose, command] = card.step ?? [];
  const place = element("p", { className: "note" }, "Run it in the folder that holds the study.");
  panel.replaceChildren(
    element("button", { type: "button", className: "close", onclick: onClose }, "Close"),
    element("h2", {}, card.title),
    element("p", { className: "fate" }, card.fate.join(" ")),
    ...(command ? [element("p", {}, purpose), element("pre", { className: "command" }, command), place] : []),
    element("h3", {}, "Its settings"),
    settingsTable(card.settings),
    element("details", { open: othersOpen }, element("summary", {}, "The study's fixed settings"), others),
    ...curves.flatMap(([label], index) => [element("h3", {}, `Its ${label}`), boxes[index]]),
  );
  curves.forEach(([, x, y], index) => drawChart(boxes[index], curveChart(x, y), [], null, () => {}));
  for (const [box, top] of scrolled) box.scrollTop = top;
}
