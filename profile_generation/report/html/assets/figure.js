// Makes a chart's figure for one selection and one width: its traces, axes, key and notes.
const FONT_PX = 11.5;
// Up to this many points are told apart by a colour each, and by a name beside each marker.
const MOST_COLOURS = 12;
const MOST_LABELS = 16;
const ROWS_PX = 680;

const escaped = (text) => text.replace(/[&<>]/g, (sign) => ({ "&": "&amp;", "<": "&lt;", ">": "&gt;" })[sign]);
// Plotly reads a subset of HTML in every label, and `%{…}` in some. This is `plot.text`, and `plain` undoes it.
const markup = (text) => escaped(text).replaceAll("%{", "%\u200b{");
const plain = (text) =>
  text.replaceAll("\u200b", "").replaceAll("&lt;", "<").replaceAll("&gt;", ">").replaceAll("&amp;", "&");

const ruler = document.createElement("canvas").getContext("2d");
function textWidth(text, sizePx, weight = 400) {
  ruler.font = `${weight} ${sizePx}px ${css("--font")}`;
  return ruler.measureText(text).width;
}

// The text in lines that fit. A word is broken only if it is longer than a line.
function wrapped(text, widthPx, sizePx, weight) {
  const fits = (line) => textWidth(line.trim(), sizePx, weight) <= widthPx;
  const lines = [""];
  for (const piece of text.split(/(?<= )/).flatMap((word) => (fits(word) ? [word] : [...word]))) {
    if (lines.at(-1) && !fits(lines.at(-1) + piece)) lines.push("");
    lines[lines.length - 1] += piece;
  }
  return lines.map((line) => line.trim());
}

const inCurve = (id, { curve }) => curve === null || data.points[id]?.curve === curve;

function figureOf(chart, selection, widthPx, heightPx) {
  const wanted = ({ meta }) =>
    !meta || (meta.point ? inCurve(meta.point, selection) : [null, meta.curve].includes(selection.curve));
  const figure = {
    traces: structuredClone(chart.traces.filter(wanted)),
    layout: { shapes: [], height: heightPx, ...structuredClone(chart.layout), width: widthPx },
    key: [],
    notes: [chart.caption],
  };
  if (chart.rows.length) arrangeRows(figure, chart.rows, selection);
  colourLines(figure, selection);
  nameMarkers(figure);
  const ids = figure.traces.flatMap((trace) => trace.meta?.point ?? trace.customdata ?? []);
  figure.points = [...new Set(chart.point ? [chart.point] : ids)];
  figure.key = keyOf(figure.traces);
  for (const along of ["x", "y"]) fitAxis(figure, along);
  if (!chart.point && figure.points.includes(selection.point)) markPoint(figure, selection.point);
  figure.tags = [
    ...(figure.points.some((id) => data.points[id].simulated) ? ["simulated"] : []),
    ...(figure.traces.some((trace) => trace.meta?.predicted) ? ["partly predicted"] : []),
  ];
  if (!figure.traces.length) figure.notes = ["The selected curve has nothing to show here."];
  return figure;
}

// One bar for each selected point, by curve and rising load. Where there are too many to name, some are named.
function arrangeRows(figure, allRows, selection) {
  const rank = (id) => 2 * (data.points[id].curve ?? data.curves.length) + data.points[id].depth;
  const rows = allRows.filter((id) => inCurve(id, selection)).sort((a, b) => rank(a) - rank(b));
  const names = rows.map((id) => data.points[id].name);
  for (const trace of figure.traces) {
    const x = rows.map((id) => trace.x[allRows.indexOf(id)]);
    Object.assign(trace, { x, y: [...rows.keys()], customdata: rows, hovertext: names.map(markup) });
  }
  figure.traces = figure.traces.filter((trace) => trace.x.some(Boolean));
  const labels = names.map((name) => wrapped(name, 0.4 * figure.layout.width, FONT_PX));
  const labelPx = 2 + 15 * Math.max(1, ...labels.map((lines) => lines.length));
  const rowsPx = Math.min((labelPx + 8) * Math.max(rows.length, 2), ROWS_PX);
  const named = [...rows.keys()].filter((row) => row % Math.ceil((labelPx * rows.length) / rowsPx) === 0);
  if (named.length < rows.length) figure.notes.push("There are too many bars to name them all.");
  figure.layout.height = rowsPx + 64;
  figure.layout.yaxis = {
    range: [rows.length - 0.5, -0.5],
    tickvals: named,
    ticktext: named.map((row) => labels[row].map(markup).join("<br>")),
    showgrid: false,
    fixedrange: true,
  };
}

// Lines of single points get a colour each. Those of many curves take their curve's, which deepens with the load.
function colourLines(figure, selection) {
  const lines = figure.traces.filter((trace) => trace.meta?.point);
  const ids = [...new Set(lines.map((trace) => trace.meta.point))];
  const curves = new Set(ids.map((id) => data.points[id].curve));
  const byPoint = ids.length <= MOST_COLOURS * (curves.size > 1 ? 1 : 2);
  // A point keeps its colour from chart to chart, even where some charts lack other points.
  const recorded = new Set(data.timelines.map(({ point }) => point).filter((id) => inCurve(id, selection)));
  const order = recorded.size > 2 * MOST_COLOURS ? ids : [...new Set([...recorded, ...ids])];
  for (const trace of lines) {
    const { name, curve, depth } = data.points[trace.meta.point];
    const ofCurve = curve === null ? "--neutral" : `--series-${curve}`;
    const color = byPoint ? `--series-${order.indexOf(trace.meta.point)}` : ofCurve;
    trace.name = markup(byPoint ? name : (data.curves[curve] ?? "no throughput"));
    trace.meta.name = markup(name);
    trace.opacity = byPoint || trace.meta.point === selection.point ? 1 : 0.25 + 0.75 * depth;
    trace.line = { width: ids.length <= 40 ? 1.75 : 1, ...trace.line, color };
    trace.marker = { ...trace.marker, color };
    trace.meta.selects = byPoint ? { point: trace.meta.point } : { curve };
  }
  if (!byPoint) figure.notes.push("Fainter lines have less load.");
}

// A marker's name shows under the pointer, and its load beside it where there are few.
function nameMarkers({ traces }) {
  for (const trace of traces.filter(({ meta, customdata }) => meta && customdata)) {
    trace.hovertext = trace.hovertext.map((note, n) => markup(data.points[trace.customdata[n]].name) + note);
  }
  const named = traces.filter((trace) => trace.textposition);
  if (named.flatMap((trace) => trace.x).length <= MOST_LABELS) for (const trace of named) trace.mode += "+text";
}

// An entry for each name. `selects` is what a click on it selects.
function keyOf(traces) {
  const entries = new Map();
  for (const { name, type, mode, line, marker, meta, showlegend } of traces) {
    if (showlegend === false) continue;
    const shape = type === "bar" ? "bar" : mode.includes("markers") ? (marker.symbol ?? "circle") : null;
    const dash = mode?.includes("lines") ? "solid" : null;
    const selects = meta?.selects ?? { curve: meta?.curve };
    entries.set(name, { name: plain(name), color: line?.color ?? marker.color, shape, dash, selects });
  }
  const key = [...entries.values()];
  if (traces.some((trace) => trace.meta?.predicted)) {
    key.push({ name: "predicted, with its 90% band", color: "--muted", dash: "dashed" });
  }
  return key;
}

// Fits an axis to the lines and markers alone, so that no error bar, band, objective or stray minimum squeezes them.
// It starts at zero, or is logarithmic where that would flatten most of the values.
function fitAxis(figure, along) {
  const axis = figure.layout[`${along}axis`];
  const traces = figure.traces.filter((trace) => trace.fill !== "toself");
  const known = (trace) => trace[along].filter((value) => value !== null);
  const values = traces.flatMap(known).sort((a, b) => a - b);
  if (!axis?.fitted || !values.length) return;
  const floor = (trace) => (along === "y" ? trace.meta?.floor : null) ?? Math.min(...known(trace));
  let [low, high] = [Math.min(...traces.map(floor)), values.at(-1) || 1];
  const log = low > 0 && (high > 40 * low || high > 5 * values[values.length >> 1]);
  const reach = log ? [low / 3, high * 3] : [0, high * 2];
  for (const limit of figure.layout.shapes.filter((shape) => !shape[`${along}ref`])) {
    const value = limit[`${along}0`];
    limit.visible = reach[0] <= value && value <= reach[1];
    if (limit.visible) [low, high] = [Math.min(low, value), Math.max(high, value)];
    const name = plain(limit.name) + (limit.visible ? "" : " (off the chart)");
    figure.key.push({ name, color: limit.line.color, dash: "dashed" });
  }
  // An error bar may add a little room. The names of markers need some too.
  const ends = traces.flatMap((trace) => trace[`error_${along}`]?.array.map((up, n) => trace[along][n] + up) ?? []);
  high = Math.min(Math.max(high, ...ends), 1.25 * high);
  const room = traces.some((trace) => trace.mode.includes("text")) ? 0.12 : 0.05;
  if (!log) return void (axis.range = [0, high * (1 + room)]);
  const [from, to] = [Math.log10(low), Math.log10(high)];
  const steps = to - from <= 3 ? [1, 2, 5] : to - from <= 5 ? [1, 3] : [1];
  const powers = Array.from({ length: Math.ceil(to - from) + 3 }, (_, n) => Math.floor(from) - 1 + n);
  axis.tickvals = powers.flatMap((power) => steps.map((step) => Number(`${step}e${power}`)));
  axis.ticktext = axis.tickvals.map((tick) => tick.toLocaleString("en", { maximumSignificantDigits: 3 }));
  axis.range = [from - 0.05 * (to - from), to + room * (to - from)];
  axis.type = "log";
  axis.title.text += ", log scale";
}

// Rings the point's markers, frames its bar, or thickens its lines and fades the others.
function markPoint(figure, id) {
  const entry = { name: `selected: ${data.points[id].name}`, color: "--text" };
  const rings = { mode: "markers", name: "selected", x: [], y: [], hoverinfo: "skip", cliponaxis: false };
  for (const trace of figure.traces) {
    const at = trace.customdata?.indexOf(id) ?? -1;
    if (trace.meta?.point === id) {
      trace.line.width *= 2;
      Object.assign(entry, { color: trace.line.color, dash: "thick" });
    } else if (trace.meta?.point) {
      trace.opacity *= 0.5;
    } else if (at >= 0 && trace.type === "bar") {
      const frame = { name: "selected", xref: "paper", x0: 0, x1: 1, y0: at - 0.5, y1: at + 0.5 };
      figure.layout.shapes = [{ ...frame, line: { color: "--text", width: 1.5 } }];
      entry.shape = "frame";
    } else if (at >= 0) {
      rings.x.push(trace.x[at]);
      rings.y.push(trace.y[at]);
      entry.shape = "ring";
    }
  }
  const marker = { symbol: "circle-open", size: 16, color: "--text", line: { width: 1.5 } };
  if (rings.x.length) figure.traces.push({ ...rings, marker });
  figure.key.push(entry);
}
