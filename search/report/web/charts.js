// Drawing the charts of charts.py with Plotly, naming the trial under the pointer, and marking the chosen one.

const CHOSEN = "#d1008f";
const HOVER_STEPS = 80; // across a chart

const PLOTLY_CONFIG = {
  displayModeBar: false,
  showSendToCloud: false,
  showTips: false,
  responsive: true,
  typesetMath: false, // a name between dollar signs stays text
};

// Plotly reads a few HTML tags in any text, and a user's names have to stay text.
const plain = text => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

function hoverText(points, cards) {
  if (points.trial === null) return plain(points.text);
  const { title, hint: [standing, settings] } = cards[points.trial];
  const lines = (settings.match(/\S.{0,38}(?= |$)|\S+/g) ?? []).map(plain);
  return [`<b>${plain(title)}</b>`, plain(standing), ...lines].join("<br>");
}

// Plotly finds only a line's corners under the pointer, so a long segment gets more of them.
function withCorners({ x, y }, step) {
  const corners = { x: [x[0]], y: [y[0]] };
  for (let i = 1; i < x.length; i++) {
    const parts = Math.ceil(Math.abs(x[i] - x[i - 1]) / step) || 1;
    for (let part = 1; part <= parts; part++) {
      corners.x.push(x[i - 1] + ((x[i] - x[i - 1]) * part) / parts);
      corners.y.push(y[i - 1] + ((y[i] - y[i - 1]) * part) / parts);
    }
  }
  return corners;
}

function markStyle({ mark, colour, weight }) {
  const size = 6.5 * weight;
  const line = { color: colour, width: 1.4 * weight };
  return {
    line: { mode: "lines", line },
    dashes: { mode: "lines", line: { ...line, dash: "5px,4px" } },
    dots: { mode: "markers", marker: { color: colour, size } },
    crosses: { mode: "markers", marker: { symbol: "x-thin", size: 0.8 * size, line } },
  }[mark];
}

// A series is one trace with gaps between its lines. A trace per trial would be too slow for a thousand.
function toTrace(series, step, cards) {
  const style = markStyle(series);
  const named = series.points.some(points => points.trial !== null || points.text);
  const trace = { x: [], y: [], customdata: [], text: [] };
  for (const points of series.points) {
    const { x, y } = named && style.mode === "lines" ? withCorners(points, step) : points;
    const text = hoverText(points, cards);
    const gap = style.mode === "lines" ? 1 : 0;
    for (let i = 0; i < x.length + gap; i++) {
      trace.x.push(x[i] ?? null);
      trace.y.push(y[i] ?? null);
      trace.customdata.push(points.trial);
      trace.text.push(text);
    }
  }
  const legend = { name: plain(series.label), showlegend: Boolean(series.label) };
  return { ...trace, ...style, ...legend, opacity: series.opacity, hoverinfo: named ? "text" : "skip" };
}

function toAxis({ title, ticks, limits, slanted }) {
  return {
    title: { text: plain(title), standoff: 6 },
    ...(ticks && { tickvals: ticks.map(([place]) => place), ticktext: ticks.map(([, text]) => plain(text)) }),
    ...(limits && { range: [...limits] }),
    ...(slanted && { tickangle: -60 }),
    automargin: true,
    showline: true,
    linecolor: "#8a8f98",
    ticks: "outside",
    ticklen: 3,
    showgrid: false,
    zeroline: false,
  };
}

function toLayout(chart) {
  return {
    xaxis: toAxis(chart.x),
    yaxis: toAxis(chart.y),
    font: { family: "system-ui, sans-serif", size: 12, color: "#1c2128" },
    margin: { l: 10, r: 10, t: 8, b: 10 },
    showlegend: chart.series.some(series => series.label),
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", itemclick: false, itemdoubleclick: false },
    hovermode: "closest",
    hoverlabel: { bgcolor: "white", bordercolor: "#8a8f98", font: { color: "#1c2128" }, align: "left" },
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom", // a finger has to scroll the page
    uirevision: true, // an update keeps the reader's zoom
  };
}

// The chosen trial's own lines and dots, to be drawn over the others.
function chosenSeries(chart, trial) {
  return chart.series.flatMap(series => {
    const points = series.points.filter(each => trial !== null && each.trial === trial);
    const weight = ["line", "dashes"].includes(series.mark) ? 2.2 : 1.7;
    return points.length ? [{ ...series, points, colour: CHOSEN, label: "", weight, opacity: 1 }] : [];
  });
}

function drawChart(box, chart, cards, chosen, onChoose) {
  const marked = chosenSeries(chart, chosen);
  const across = chart.series.flatMap(series => series.points.flatMap(points => points.x));
  const span = across.reduce((a, b) => Math.max(a, b), -Infinity) - across.reduce((a, b) => Math.min(a, b), Infinity);
  const traces = [...chart.series, ...marked].map(series => toTrace(series, span / HOVER_STEPS || 1, cards));
  const isNew = !box.data;
  Plotly.react(box, traces, toLayout(chart), PLOTLY_CONFIG);
  if (isNew) {
    box.on("plotly_click", ({ points: [{ customdata }] }) => Number.isInteger(customdata) && onChoose(customdata));
  }
}
