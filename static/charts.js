// Charts on uPlot. One is described by {xLabel, xUnit, yUnit, points, marks, top, lines: [{label, x, y}]}.
// With `days`, a list of dates, its lines have no x, and are drawn as stacked bars.
const HEIGHT = 190;
const SERIES_COLOURS = 5;
const REFRESH_MS = 4000;
const DASHES = { active: [6, 3], cached: [2, 3], peak: [10, 3, 2, 3] };
const dark = matchMedia("(prefers-color-scheme: dark)");
const drawn = new WeakMap();

const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
const number = (value, digits) => value.toLocaleString("en", { maximumFractionDigits: digits });
const FORMATS = {
  bytes: (value) => (value >= 1e9 ? `${number(value / 1e9, 2)} GB` : `${number(value / 1e6, 0)} MB`),
  count: (value) => number(value, 0),
  seconds: (value) => (value < 1 ? `${number(value * 1000, 1)} ms` : `${number(value, 2)} s`),
  nats: (value) => value.toLocaleString("en", { maximumSignificantDigits: 2, maximumFractionDigits: 5, roundingPriority: "lessPrecision" }),
  share: (value) => `${number(value * 100, 0)}%`,
};
// For a chart with nothing above zero. One of KL divergences never ends lower, so that noise looks flat.
const EMPTY_TOPS = { bytes: 1e9, count: 1, seconds: 1, nats: 0.001 };
const compact = (value) => value.toLocaleString("en", { notation: "compact", maximumFractionDigits: 1 });
const WHOLE_STEPS = Array.from({ length: 13 }, (_, power) => [1, 2, 5].map((step) => step * 10 ** power)).flat();
const clock = (at, options) => new Date(at * 1000).toLocaleString(undefined, { hourCycle: "h23", ...options });

function xText(chart, plot, value) {
  if (chart.xUnit === "day") return chart.days[value] ?? "";
  if (chart.xUnit === "turn") return number(value, 0);
  if (chart.xUnit !== "time") return `${number(value, 1)} ${chart.xUnit}`;
  const days = (plot.scales.x.max - plot.scales.x.min) / 86400;
  const time = { hour: "2-digit", minute: "2-digit" };
  return clock(value, days > 5 ? { month: "short", day: "numeric" } : days > 1 ? { weekday: "short", ...time } : time);
}

function drawMarks(plot, marks) {
  const { ctx, bbox } = plot;
  let labelledFrom = Infinity;
  ctx.save();
  ctx.strokeStyle = ctx.fillStyle = colour("quiet");
  ctx.lineWidth = devicePixelRatio;
  ctx.setLineDash([3, 4]);
  ctx.textAlign = "right";
  ctx.textBaseline = "bottom";
  for (const { at, label } of marks) {
    const x = Math.min(plot.valToPos(at, "x", true), bbox.left + bbox.width);
    ctx.beginPath();
    ctx.moveTo(x, bbox.top);
    ctx.lineTo(x, bbox.top + bbox.height);
    ctx.stroke();
    if (x < labelledFrom) {
      ctx.fillText(label, x, bbox.top - 2); // above the plot, where no line crosses it
      labelledFrom = x - ctx.measureText(label).width - 10;
    }
  }
  ctx.restore();
}

// Each series is the sum of itself and those after it, which are drawn over it.
function stacked({ days, lines }) {
  const sums = lines.map((_, first) => days.map((_, day) => lines.slice(first).reduce((sum, line) => sum + line.y[day], 0)));
  return [days.map((_, day) => day), ...sums];
}

function asBars(state, index, format) {
  return {
    paths: uPlot.paths.bars({ size: [0.8, 40] }),
    fill: colour(state.chart.lines[index].colour),
    width: 0,
    value: (plot, sum, series, day) => (day == null ? "" : format(state.chart.lines[index].y[day])),
  };
}

// At rest a legend names the lines. The row for x joins it while the pointer is on the chart.
function showPosition(plot) {
  plot.root.querySelector(".u-series").hidden = plot.cursor.idx == null;
}

function create(element, state, data) {
  const { chart } = state;
  const format = FORMATS[chart.yUnit];
  const axis = { stroke: colour("quiet"), grid: { stroke: colour("line"), width: 1 }, ticks: { show: false } };
  const top = (highest) => (chart.yUnit === "share" ? 1 : Math.min(state.chart.top ?? Infinity, Math.max(highest || EMPTY_TOPS[chart.yUnit], chart.yUnit === "nats" ? EMPTY_TOPS.nats : 0) * 1.15));
  const isCounted = ["day", "turn"].includes(chart.xUnit);
  const xRange = (_, low, high) => [low - 0.5, high + 0.5];
  const options = {
    width: element.clientWidth,
    height: HEIGHT,
    padding: [null, chart.xUnit === "time" ? null : 42, null, null],
    cursor: { drag: { x: false }, y: false },
    scales: { x: { time: chart.xUnit === "time", ...(isCounted && { range: xRange }) }, y: { range: (_, low, highest) => [0, top(highest)] } },
    axes: [
      { ...axis, size: 28, space: chart.xUnit === "turn" ? 50 : 90, ...(isCounted && { incrs: WHOLE_STEPS }), values: (plot, ticks) => ticks.map((at) => xText(state.chart, plot, at)) },
      chart.yUnit === "count"
        ? { ...axis, size: 62, incrs: WHOLE_STEPS, values: (_, ticks) => ticks.map(compact) }
        : { ...axis, size: 62, values: (_, ticks) => ticks.map(format) },
    ],
    series: [
      { label: chart.xLabel, value: (plot, at) => (at == null ? "" : xText(state.chart, plot, at)) },
      ...chart.lines.map((line, index) => ({
        label: line.label,
        stroke: colour(line.colour ?? `series-${index % SERIES_COLOURS}`),
        dash: line.dash,
        width: line.dash ? 1 : 1.75,
        points: { show: Boolean(chart.points) },
        value: (_, value) => (value == null ? "" : format(value)),
        ...(line.dots && { paths: () => null, points: { show: true, fill: colour(`series-${index % SERIES_COLOURS}`) } }),
        ...(chart.days && asBars(state, index, format)),
      })),
    ],
    hooks: { draw: [(plot) => drawMarks(plot, state.chart.marks ?? [])], ready: [showPosition], setLegend: [showPosition] },
  };
  return new uPlot(options, data, element);
}

// New figures go into the chart that is there, which keeps the lines that were switched off.
function draw(element, chart) {
  const data = chart.days ? stacked(chart) : uPlot.join(chart.lines.map((line) => [line.x, line.y]));
  const shape = JSON.stringify([dark.matches, element.clientWidth, chart.lines.map((line) => line.label)]);
  const state = Object.assign(drawn.get(element) ?? {}, { chart });
  drawn.set(element, state);
  if (state.shape === shape) return state.plot.setData(data);
  state.plot?.destroy();
  Object.assign(state, { shape, plot: create(element, state, data) });
}

export function drawCharts() {
  for (const element of document.querySelectorAll("[data-chart]")) draw(element, JSON.parse(element.dataset.chart));
}

export function followMemory(element) {
  const words = JSON.parse(element.dataset.memory);
  const panel = element.parentElement;

  async function update() {
    if (document.hidden) return;
    const response = await fetch(`/charts/memory?span=${panel.querySelector("select").value}`).catch(() => null);
    if (!response?.ok || response.redirected) return; // connection.js shows the badge, or leads to the login
    const { x, lines, marks } = await response.json();
    const models = [...new Set(lines.map((line) => line.model).filter(Boolean))];
    const shown = lines.filter((line) => line.figure === "process" || panel.querySelector("input").checked);
    if (!shown.length) return;
    draw(element, {
      xLabel: words.time,
      xUnit: "time",
      yUnit: "bytes",
      marks: marks.map(({ at, reason }) => ({ at, label: words[reason] })),
      lines: shown.map(({ model, figure, values }) => ({
        label: model ? [model.split("/").at(-1), words[figure]].filter(Boolean).join(" · ") : words.machine,
        colour: model ? `series-${models.indexOf(model) % SERIES_COLOURS}` : "edge",
        dash: DASHES[figure],
        x,
        y: values,
      })),
    });
  }

  panel.addEventListener("change", update);
  document.addEventListener("visibilitychange", update);
  setInterval(update, REFRESH_MS);
  update();
}

function redraw() {
  for (const element of document.querySelectorAll(".chart")) {
    if (drawn.has(element)) draw(element, drawn.get(element).chart);
  }
}
dark.addEventListener("change", redraw);
addEventListener("resize", redraw);
