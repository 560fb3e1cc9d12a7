// Draws a figure with plotly, so that no text covers another, and draws the signs of its key.
const AXIS = {
  automargin: true,
  gridcolor: "--grid",
  linecolor: "--line",
  zeroline: false,
  tickangle: 0,
  ticklabelstandoff: 5,
  separatethousands: true,
  exponentformat: "none",
  title: { standoff: 10, font: { size: 12 } },
};
const TEMPLATE = {
  layout: {
    paper_bgcolor: "--card",
    plot_bgcolor: "--card",
    font: { family: css("--font"), size: FONT_PX, color: "--muted" },
    margin: { l: 10, r: 20, t: 12, b: 10 },
    // Plotly's legend scrolls, or covers the curves, where it has little room. The key is ours.
    showlegend: false,
    hovermode: "closest",
    hoverlabel: { bgcolor: "--card", bordercolor: "--line", font: { color: "--text", family: css("--font") } },
    xaxis: { ...AXIS, showline: true },
    yaxis: AXIS,
  },
};
const CONFIG = { typesetMath: false, displayModeBar: false, showTips: false, doubleClick: false };

async function plotInto(element, { traces, layout }, dragmode) {
  const fresh = !element.data;
  const drawn = themed({ ...layout, template: TEMPLATE, dragmode });
  const roomPx = { xaxis: layout.width * (layout.barmode === "stack" ? 0.55 : 0.78), yaxis: layout.height - 64 };
  for (const [name, px] of Object.entries(roomPx)) {
    const title = drawn[name]?.title;
    if (title) title.text = wrapped(title.text, px, 12).join("<br>");
  }
  element.style.height = `${layout.height}px`;
  const plotted = Plotly.react(element, themed(traces), drawn, CONFIG);
  for (const svg of element.querySelectorAll(".main-svg")) svg.setAttribute("viewBox", `0 0 ${layout.width} ${layout.height}`);
  await plotted;
  if (fresh) element.on("plotly_afterplot", () => hideCovering(element));
  hideCovering(element);
}

// Hides each label of a tick or a marker that would touch an earlier one, or leave the chart.
function hideCovering(element) {
  const frame = element.getBoundingClientRect();
  const labels = [...element.querySelectorAll("[class$=tick] > text"), ...element.querySelectorAll(".textpoint text")];
  const boxes = labels.map((label) => label.getBoundingClientRect());
  const kept = [];
  for (const [n, box] of boxes.entries()) {
    const touches = (other) =>
      box.left < other.right + 4 && other.left < box.right + 4 && box.top < other.bottom && other.top < box.bottom;
    const hidden = kept.some(touches) || box.right > frame.right + 1 || box.top < frame.top - 1;
    labels[n].style.visibility = hidden ? "hidden" : "";
    if (!hidden) kept.push(box);
  }
}

const SIGN_PX = 24;
const SHAPES = {
  circle: "M8 7a4 4 0 1 0 8 0a4 4 0 1 0-8 0",
  square: "M8 3h8v8h-8z",
  diamond: "M12 1.5l5.5 5.5l-5.5 5.5l-5.5-5.5z",
  "triangle-up": "M12 2l5.5 8h-11z",
  "triangle-down": "M12 12l5.5-8h-11z",
  bar: "M4 1h16v12h-16z",
};
const OUTLINES = { ring: "M6 7a6 6 0 1 0 12 0a6 6 0 1 0-12 0", frame: "M2 2h20v10h-20z" };
const DASHES = { solid: 'stroke-width="2"', thick: 'stroke-width="4"', dashed: 'stroke-width="2" stroke-dasharray="6 3"' };

// The sign of an entry in the key, as SVG.
function sign(entry) {
  const { color, shape, dash } = themed(entry);
  return [
    `<svg width="${SIGN_PX}" height="14" stroke="${color}" aria-hidden="true">`,
    dash ? `<path d="M0 7h${SIGN_PX}" ${DASHES[dash]}/>` : "",
    shape in SHAPES ? `<path d="${SHAPES[shape]}" fill="${color}"/>` : "",
    shape in OUTLINES ? `<path d="${OUTLINES[shape]}" fill="none" stroke-width="1.5"/>` : "",
    "</svg>",
  ].join("");
}
