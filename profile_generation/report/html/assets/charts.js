// Draws the figures that the page carries as JSON, in the colours of the current theme.
(() => {
  const data = JSON.parse(document.getElementById("data").textContent);
  const picker = document.getElementById("point");
  const filter = document.getElementById("curve");
  const css = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();

  // A copy in which each colour that names a CSS variable has its value.
  const themed = (value) => {
    const known = {};
    const resolve = (name) => (name?.startsWith?.("--") ? (known[name] ??= css(name)) : name);
    return JSON.parse(JSON.stringify(value), (key, item) =>
      key.endsWith("color") ? (Array.isArray(item) ? item.map(resolve) : resolve(item)) : item,
    );
  };

  const axis = {
    automargin: true,
    gridcolor: "--grid",
    linecolor: "--line",
    zeroline: false,
    ticklabelstandoff: 5,
    separatethousands: true,
    exponentformat: "none",
    title: { standoff: 10, font: { size: 12 } },
  };
  // On each chart, so that a picture of one still says it.
  const watermark = (chart) => ({
    text: "simulated",
    xref: "paper",
    yref: "paper",
    x: 1,
    ...(chart.wide ? { y: 1, yshift: 10, yanchor: "bottom" } : { y: 0, yshift: -28, yanchor: "top" }),
    showarrow: false,
    font: { color: "--warning", size: 11 },
  });
  const template = {
    layout: {
      paper_bgcolor: "--card",
      plot_bgcolor: "--card",
      font: { family: css("--font"), size: 11.5, color: "--muted" },
      margin: { l: 10, r: 24, t: 12, b: 10 },
      showlegend: true,
      legend: {
        orientation: "h",
        x: 0,
        y: 1.02,
        yanchor: "bottom",
        maxheight: 64,
        traceorder: "normal",
        font: { color: "--text" },
      },
      hovermode: "closest",
      hoverlabel: { bgcolor: "--card", bordercolor: "--line", font: { color: "--text", family: css("--font") } },
      modebar: { bgcolor: "--card", color: "--line", activecolor: "--text" },
      xaxis: { ...axis, showline: true },
      yaxis: axis,
    },
  };

  async function draw(element, chart) {
    const fresh = !element.data;
    const wanted = ({ meta }) => !filter?.value || !meta || String(meta.curve) === filter.value;
    const traces = themed(chart.traces.filter(wanted));
    const annotations = data.simulated ? [watermark(chart)] : [];
    const layout = themed({ ...chart.layout, annotations, template, height: chart.height_px });
    element.style.height = `${chart.height_px}px`;
    await Plotly.react(element, traces, layout, {
      responsive: true,
      displaylogo: false,
      typesetMath: false,
      modeBarButtons: [["toImage", "resetScale2d"]],
      toImageButtonOptions: { filename: chart.id, scale: 2 },
    });
    if (fresh && element.id !== "sessions") {
      element.on("plotly_click", ({ points: [point] }) => pick(point.data.meta?.point ?? point.customdata));
    }
  }

  function drawTimeline() {
    const chart = data.timelines.find(({ id }) => id === picker.value);
    document.getElementById("sessions-caption").textContent = chart.caption;
    return draw(document.getElementById("sessions"), chart);
  }

  function pick(id) {
    if (!data.timelines.some((chart) => chart.id === id)) return;
    picker.value = id;
    drawTimeline();
    document.getElementById("timeline").scrollIntoView({ behavior: "smooth" });
  }

  async function drawAll() {
    document.body.ariaBusy = "true";
    for (const chart of data.charts) {
      await draw(document.getElementById(`chart-${chart.id}`), chart);
      await new Promise((resume) => setTimeout(resume)); // let the page scroll meanwhile
    }
    if (picker) await drawTimeline();
    document.body.ariaBusy = "false";
  }

  if (picker) {
    if (data.timelines.some(({ id }) => id === data.first)) picker.value = data.first;
    picker.addEventListener("change", drawTimeline);
  }
  filter?.addEventListener("change", drawAll);
  addEventListener("themechange", drawAll);
  drawAll();
})();
