// Saves a chart as a picture that needs no page around it: title, model, chart, whole key and caption.
// The picture is the same from any screen, and is zoomed as far as `shown`, the layout of the chart in the page.
const SLIDE = { widthPx: 900, chartPx: 360, marginPx: 24, scale: 2 };

async function slideOf(chart, title, selection, shown) {
  const { widthPx, marginPx } = SLIDE;
  const innerPx = widthPx - 2 * marginPx;
  const figure = figureOf(chart, selection, innerPx, Math.max(chart.height_px, SLIDE.chartPx));
  for (const name of ["xaxis", "yaxis"]) {
    const { range, autorange, fixedrange } = shown?.[name] ?? {};
    if (range && !autorange && !fixedrange) figure.layout[name].range = range;
  }
  const parts = [];
  let y = marginPx;
  const write = (line, x, top, sizePx, colour, weight = 400) =>
    parts.push(
      `<text x="${x}" y="${top + sizePx}" font-size="${sizePx}" font-weight="${weight}" fill="${css(colour)}">` +
        `${escaped(line.replace(/[\0-\x1f]/g, " "))}</text>`,
    );
  const paragraph = (text, sizePx, colour, weight) => {
    for (const line of wrapped(text, innerPx, sizePx, weight)) {
      write(line, marginPx, y, sizePx, colour, weight);
      y += 1.45 * sizePx;
    }
  };

  paragraph(title + (figure.tags.length ? ` (${figure.tags.join(", ")})` : ""), 20, "--text", 600);
  const setup = new Set([data.model, ...figure.points.flatMap((id) => data.points[id].setup)]);
  paragraph([...setup].filter(Boolean).join(" · "), 14, "--muted");
  parts.push(`<g transform="translate(${marginPx} ${y + 4})">${await chartSvg(figure)}</g>`);
  y += figure.layout.height + 10;

  let x = 0;
  for (const entry of figure.key) {
    const lines = wrapped(entry.name, innerPx - SIGN_PX - 6, 13);
    const entryPx = lines.length > 1 ? innerPx : SIGN_PX + 6 + textWidth(entry.name, 13);
    if (x && x + entryPx > innerPx) [x, y] = [0, y + 20];
    parts.push(`<g transform="translate(${marginPx + x} ${y + 1})">${sign(entry)}</g>`);
    for (const [n, line] of lines.entries()) write(line, marginPx + x + SIGN_PX + 6, y + 20 * n, 13, "--text");
    [x, y] = [x + entryPx + 18, y + 20 * (lines.length - 1)];
  }
  y += 28;
  paragraph(figure.notes.join(" "), 12, "--muted");

  const size = `width="${widthPx}" height="${Math.ceil(y + marginPx / 2)}"`;
  const open = `<svg xmlns="http://www.w3.org/2000/svg" ${size} font-family='${css("--font").replaceAll("'", '"')}'>`;
  return `${open}<rect ${size} fill="${css("--card")}"/>${parts.join("")}</svg>`;
}

// The chart's layers as SVG. It is drawn out of sight, since text can be measured only in the page.
async function chartSvg(figure) {
  const element = document.body.appendChild(document.createElement("div"));
  element.style.cssText = `position: fixed; top: 0; left: -200vw; width: ${figure.layout.width}px; opacity: 0`;
  try {
    await plotInto(element, figure, false);
    // Plotly's style sheet, which a picture lacks, makes these handles invisible.
    for (const handles of element.querySelectorAll(".draglayer")) handles.remove();
    // Lines must grow with the picture's scale, as its text does.
    for (const path of element.querySelectorAll("path")) path.style.vectorEffect = "";
    return [...element.querySelectorAll(".main-svg")].map((svg) => new XMLSerializer().serializeToString(svg)).join("");
  } finally {
    Plotly.purge(element);
    element.remove();
  }
}

async function saveSlide(chart, title, selection, shown) {
  const image = new Image();
  image.src = `data:image/svg+xml,${encodeURIComponent(await slideOf(chart, title, selection, shown))}`;
  await image.decode();
  const canvas = document.createElement("canvas");
  [canvas.width, canvas.height] = [image.width * SLIDE.scale, image.height * SLIDE.scale];
  canvas.getContext("2d").drawImage(image, 0, 0, canvas.width, canvas.height);
  const link = document.createElement("a");
  link.href = URL.createObjectURL(await new Promise((done) => canvas.toBlob(done)));
  link.download = `${chart.point ? "timeline-" : ""}${chart.id}.png`;
  link.click();
}
