// The selection, and all that it drives: the charts, the timeline, the menus and the tables' rows.
const curveMenu = document.getElementById("curve");
const timelineMenu = document.getElementById("point");
const selectionBar = document.getElementById("selection");
const pointRows = document.querySelectorAll("tr[data-point]");
// A curve's index and a point's id. Null means all curves, and no point.
const selection = { curve: null, point: null };
let timeline = null;

const made = (tag, properties) => Object.assign(document.createElement(tag), properties);

// A chart's place in the page, with the tools and the key around it. `chartNow` gives the chart to show there.
function panel(element, chartNow) {
  const self = { element, chartNow, tags: made("span", { className: "tags" }), key: made("div", { className: "key" }) };
  self.caption = element.parentElement.querySelector("figcaption");
  // On a touch screen a swipe must scroll, so dragging zooms only while that is switched on.
  self.zooming = !matchMedia("(any-pointer: coarse)").matches;
  const zoom = made("button", { type: "button", textContent: "Zoom", ariaPressed: "false", hidden: self.zooming });
  zoom.addEventListener("click", () => {
    zoom.ariaPressed = String((self.zooming = !self.zooming));
    redraw([self]);
  });
  const save = made("button", { type: "button", textContent: "Save", title: "Save this chart as a PNG" });
  save.addEventListener("click", () => {
    const chart = chartNow();
    saveSlide(chart, chart.point ? `Sessions over time at ${chart.title}` : chart.title, selection, element.layout);
  });
  const tools = made("div", { className: "tools" });
  tools.append(zoom, save);
  element.parentElement.querySelector("h3").append(" ", self.tags);
  element.parentElement.prepend(tools);
  element.after(self.key);
  return self;
}

async function draw(self) {
  const { element } = self;
  const chart = self.chartNow();
  const fresh = !element.data;
  self.widthPx = element.clientWidth;
  const figure = figureOf(chart, selection, self.widthPx, chart.height_px);
  self.tags.textContent = figure.tags.join(", ");
  self.caption.textContent = chart.traces.length ? figure.notes.join(" ") : chart.caption;
  self.key.replaceChildren(...figure.key.map(keyEntry));
  await plotInto(element, figure, self.zooming && "zoom");
  if (!fresh) return;
  element.on("plotly_doubleclick", () => setTimeout(redraw, 0, [self]));
  if (chart.point) return;
  element.on("plotly_click", ({ points: [{ data: trace, customdata }] }) => {
    const point = trace.meta?.point ?? customdata;
    if (!point) return;
    const stalls = chart.id === "stalls";
    select({ point }, stalls && worstFor(point, trace.name));
    if (stalls) document.getElementById("timeline").scrollIntoView({ behavior: "smooth" });
  });
}

function keyEntry(entry) {
  const [part, value] = Object.entries(entry.selects ?? {})[0] ?? [];
  const selects = (value ?? null) !== null && (part === "point" || data.curves.length > 1);
  const element = made(selects ? "button" : "span", { innerHTML: sign(entry) });
  element.append(entry.name);
  if (selects) {
    element.ariaPressed = String(selection[part] === value);
    element.addEventListener("click", () => toggle(part, value));
  }
  return element;
}

// Draws the panels one at a time, those in view first, so that the page answers meanwhile.
const stale = new Set();
async function redraw(some) {
  for (const self of some) stale.add(self);
  if (document.body.ariaBusy === "true") return;
  document.body.ariaBusy = "true";
  const inView = ({ element }) => Math.abs(element.getBoundingClientRect().top) < innerHeight;
  while (stale.size) {
    const self = [...stale].find(inView) ?? [...stale][0];
    stale.delete(self);
    await draw(self).catch(reportError);
    await new Promise((resume) => setTimeout(resume));
  }
  document.body.ariaBusy = "false";
}

const timelinesOf = (point) => data.timelines.filter((each) => each.point === point);
const worstFor = (point, cause) =>
  timelinesOf(point).sort((a, b) => (b.lost_ms[cause] ?? 0) - (a.lost_ms[cause] ?? 0))[0];

// The selected point's timeline. Without one, it is that of the run's best point or of the curve's highest load.
function timelineToShow() {
  const offered = data.timelines.filter(({ point }) => inCurve(point, selection));
  const highest = offered.find(({ point }) => data.points[point].depth === 1) ?? offered[0];
  if (!selection.point && highest) return offered.find(({ point }) => point === data.first) ?? highest;
  const point = selection.point ?? Object.keys(data.points).find((id) => inCurve(id, selection));
  const title = data.points[point].name;
  const caption = `This page has no timeline of ${title}.`;
  const layout = { xaxis: { visible: false }, yaxis: { visible: false } };
  return timelinesOf(point)[0] ?? { id: "", point, title, caption, traces: [], layout, rows: [], height_px: 40 };
}

function select(change, chosenTimeline) {
  Object.assign(selection, change);
  // The later choice wins where the point is not on the curve.
  if (selection.point && !inCurve(selection.point, selection)) selection["point" in change ? "curve" : "point"] = null;
  const { curve, point } = selection;
  if (curveMenu) curveMenu.value = curve ?? "";
  if (timelineMenu) {
    timeline = chosenTimeline || timelineToShow();
    const offered = data.timelines.filter((each) => inCurve(each.point, selection));
    const options = (timeline.id ? offered : [timeline, ...offered]).map(({ title, id }) => new Option(title, id));
    timelineMenu.replaceChildren(...options);
    timelineMenu.value = timeline.id;
  }
  for (const row of pointRows) {
    row.hidden = !inCurve(row.dataset.point, selection);
    row.classList.toggle("selected", row.dataset.point === point);
  }
  const words = [curve === null ? "" : `Only ${data.curves[curve]}`, point && `Selected: ${data.points[point].name}`];
  selectionBar.firstElementChild.textContent = words.filter(Boolean).join(" · ");
  selectionBar.querySelector("a").hidden = !timelineMenu;
  selectionBar.hidden = curve === null && !point;
  redraw(panels);
}

const toggle = (part, value) => select({ [part]: selection[part] === value ? null : value });

const panels = data.charts.map((chart) => panel(document.getElementById(`chart-${chart.id}`), () => chart));
if (timelineMenu) panels.push(panel(document.getElementById("sessions"), () => timeline));

// A search measures some loads twice. Their rows are numbered as in the charts.
for (const row of pointRows) row.cells[0].append(data.points[row.dataset.point].number);

curveMenu?.addEventListener("change", () => select({ curve: curveMenu.value ? Number(curveMenu.value) : null }));
timelineMenu?.addEventListener("change", () => {
  const chosen = data.timelines.find(({ id }) => id === timelineMenu.value);
  select({ point: chosen.point }, chosen);
});
document.addEventListener("click", ({ target }) => {
  const point = target.closest?.("tr[data-point]")?.dataset.point;
  if (point && getSelection().isCollapsed) toggle("point", point);
});
selectionBar.querySelector("button").addEventListener("click", () => select({ curve: null, point: null }));
addEventListener("themechange", () => redraw(panels));
// Only a width that lasts is drawn: turning a phone or taking a screenshot passes through others.
let resizing;
addEventListener("resize", () => {
  clearTimeout(resizing);
  resizing = setTimeout(() => redraw(panels.filter((self) => self.widthPx !== self.element.clientWidth)), 150);
});
// Printing does not wait, but plotly has drawn a chart by the time that it returns its promise.
addEventListener("beforeprint", () => panels.forEach(draw));
select({});
