// Draws the report's plots.
const PALETTE = ["blue", "orange", "green", "purple", "red", "grey"];
const COLOURS = {
  "compute": "blue", "communication": "orange", "bubble": "grey", "optimizer": "purple",
  "weights": "blue", "gradients": "orange", "optimizer state": "purple", "activations": "green",
  "reserve": "grey", "forward": "blue", "backward": "green", "backward (inputs)": "green",
  "backward (weights)": "pale-green", "gradient reduction": "orange", "first pass": "pale-blue",
  "omitted micro-batches": "rule",
};
const fastest = data.front[0];
const [timeUnit, timeScale] = fastest.seconds >= 1 ? ["s", 1] : ["ms", 1e3];
const [sizeUnit, sizeScale] = fastest.bytes >= 2 ** 30 ? ["GiB", 2 ** -30] : ["MiB", 2 ** -20];
const time = (plan) => plan.seconds * timeScale;
const size = (plan) => plan.bytes * sizeScale;
const label = (plan) => `${plan.plan}<br>${plan.cost}`;
const rows = [...document.querySelectorAll("#front tbody tr")];
let chooseAgain = () => choose(data.winner);

function logAxis(title, low, high) {
  // Plotly's own ticks on a short log axis come in two sizes.
  const ratio = high / low;
  const steps = ratio > 50 ? [1, 3] : ratio > 5 ? [1, 2, 3, 5] : [1, 1.5, 2, 3, 4, 5, 6, 8];
  const tickvals = Array.from({ length: 12 }, (_, power) => steps.map((step) => step * 10 ** power / 1000)).flat();
  const range = [low, high].map(Math.log10);
  return axis(title, { type: "log", range, tickvals, ticktext: tickvals.map(String) });
}

function unitAxis(unit) {
  return axis("", { ticksuffix: ` ${unit}` });
}

function stageAxis(count) {
  return axis("stage", { range: [count - 0.5, -0.5], dtick: Math.ceil(count / 8), showgrid: false });
}

function points(name, plans, marker, x = size) {
  return {
    name, marker, mode: "markers", x: plans.map(x), y: plans.map(time),
    customdata: plans.map((plan) => data.tried.indexOf(plan)),
    hovertext: plans.map(label), hoverinfo: "text",
  };
}

function drawPareto() {
  const ring = { size: 19, symbol: "circle-open", color: colour("orange"), line: { width: 3 } };
  const traces = [
    points("tried", data.tried.filter((plan) => plan.fits), { size: 6, color: colour("grey") }),
    points("does not fit", data.tried.filter((plan) => !plan.fits), { size: 6, color: colour("pale-red"), symbol: "x" }),
    { ...points("front", data.front, { size: 10, color: colour("blue") }), mode: "lines+markers", line: { shape: "vh" } },
    { ...points("chosen", [fastest], ring), hoverinfo: "skip", showlegend: false },
  ];
  const smallest = data.front.at(-1);
  draw("pareto", traces, {
    xaxis: logAxis(`peak memory a device (${sizeUnit})`, size(smallest) / 1.2, size(fastest) * 2),
    yaxis: logAxis(`step time (${timeUnit})`, time(fastest) / 1.25, Math.max(time(smallest), time(fastest) * 2) * 1.2),
    shapes: data.cap < fastest.bytes * 8 ? [limit("memory cap", "x", data.cap * sizeScale)] : [],
  });
}

function choosePoint({ points: [point] }) {
  if (point.data.name === "front") return choose(point.pointNumber);
  // Each plan of the front was also tried, so two points lie there.
  const plan = data.tried[point.customdata];
  const same = data.front.findIndex((p) => p.seconds === plan.seconds && p.bytes === plan.bytes);
  return same < 0 ? chooseTried(plan) : choose(same);
}

function drawStages(id, stages, field, scale, unit, shapes) {
  const kinds = Object.keys(stages[0][field]).filter((kind) => stages.some((s) => s[field][kind]));
  const traces = kinds.map((kind) => ({
    type: "bar", orientation: "h", name: kind, marker: { color: colour(COLOURS[kind]) },
    x: stages.map((stage) => stage[field][kind] * scale), y: stages.map((_, at) => at),
    hovertemplate: `${kind}: %{x:.3r} ${unit}<extra></extra>`,
  }));
  draw(id, traces, { barmode: "stack", xaxis: unitAxis(unit), yaxis: stageAxis(stages.length), shapes });
}

function drawTimeline(plan) {
  const plot = document.getElementById("timeline");
  // Outlines would hide bars of a few pixels.
  const isRoomy = ([, , length]) => length / plan.seconds * plot.clientWidth > 3;
  const traces = Object.entries(plan.spans).map(([kind, spans]) => ({
    type: "bar", orientation: "h", name: kind, width: 0.8,
    marker: { color: colour(COLOURS[kind]), line: { color: colour("card"), width: spans.map((span) => 0.5 * isRoomy(span)) } },
    y: spans.map(([stage]) => stage),
    base: spans.map(([, start]) => start * timeScale),
    x: spans.map(([, , length]) => length * timeScale),
    hovertext: spans.map(([, , length, micro]) =>
      `${kind}${micro === null ? "" : `, micro-batch ${micro}`}: ${(length * 1e3).toFixed(2)} ms`),
    hoverinfo: "text",
  }));
  const height = Math.min(110 + 26 * plan.stages.length, 600) + 90 * (plot.clientWidth < 600);
  plot.style.height = `${height}px`;
  draw("timeline", traces, {
    barmode: "overlay", height, xaxis: unitAxis(timeUnit), yaxis: stageAxis(plan.stages.length),
  });
}

function mark(plan, number) {
  Plotly.restyle("pareto", { x: [[size(plan)]], y: [[time(plan)]] }, 3);
  rows.forEach((row, at) => row.setAttribute("aria-current", at === number));
  document.getElementById("chosen").hidden = number === null;
  document.getElementById("tried").hidden = number !== null;
}

function choose(number) {
  chooseAgain = () => choose(number);
  const plan = data.front[number];
  mark(plan, number);
  for (const panel of document.querySelectorAll("[data-plan]")) {
    panel.hidden = Number(panel.dataset.plan) !== number;
  }
  const cap = data.cap < plan.bytes * 2 ? [limit("", "x", data.cap * sizeScale)] : [];
  drawStages("time", plan.stages, "time_s", timeScale, timeUnit, []);
  drawStages("memory", plan.stages, "memory_bytes", sizeScale, sizeUnit, cap);
  drawTimeline(plan);
}

function chooseTried(plan) {
  chooseAgain = () => chooseTried(plan);
  mark(plan, null);
  document.querySelector("#tried h2").textContent =
    `${plan.plan}: ${plan.cost}${plan.fits ? "" : ", does not fit"}`;
  document.querySelector("#tried pre").textContent = plan.line;
}

function drawConvergence() {
  const fitting = data.tried.filter((plan) => plan.fits);
  const traces = [...new Set(fitting.map((plan) => plan.source))].map((source, at) => points(
    source, fitting.filter((plan) => plan.source === source),
    { size: 6, opacity: 0.65, color: colour(PALETTE[at % PALETTE.length]) }, (plan) => plan.at,
  ));
  const records = [...data.records, [data.tried.at(-1).at, data.front[data.winner].seconds]];
  traces.push({
    name: "best so far", mode: "lines", line: { shape: "hv", color: colour("ink") }, hoverinfo: "skip",
    x: records.map(([at]) => at), y: records.map(([, seconds]) => seconds * timeScale),
  });
  const bound = data.bound * 10 > fastest.seconds ? data.bound * timeScale : null;
  const top = Math.max(records[0][1] * timeScale * 1.2, time(fastest) * 4);
  draw("convergence", traces, {
    xaxis: axis("seconds into the search"),
    yaxis: logAxis(`step time (${timeUnit})`, (bound ?? time(fastest)) / 1.15, top),
    shapes: bound ? [limit("lower bound", "y", bound)] : [],
  });
}

function drawCurves(id, xaxis, unit) {
  const curves = data.curves[id];
  const names = [...new Set(curves.map((curve) => curve.name))];
  const traces = curves.flatMap((curve, at) => {
    const color = colour(PALETTE[names.indexOf(curve.name)]);
    const series = (pairs) => ({
      name: curve.name, legendgroup: curve.name, x: pairs.map(([x]) => x), y: pairs.map(([, y]) => y),
      hovertemplate: `${curve.name}: %{y:.3r} ${unit} at %{x:,.0f}<extra></extra>`,
    });
    const line = { color, dash: curve.across ? "dash" : "solid" };
    const marker = { color, size: 5, symbol: curve.across ? "diamond" : "circle" };
    return [
      { ...series(curve.line), mode: "lines", line, showlegend: at < names.length },
      { ...series(curve.points), mode: "markers", marker, showlegend: false },
    ];
  });
  if (curves.length) draw(id, traces, { xaxis, yaxis: axis(unit, { rangemode: "tozero" }) });
}

rows.forEach((row, number) => {
  row.tabIndex = 0;
  row.addEventListener("click", () => choose(number));
  row.addEventListener("keydown", (event) => event.key === "Enter" && choose(number));
});
inEachTheme(() => {
  drawPareto();
  chooseAgain();
  drawConvergence();
  drawCurves("matmul", axis("side of a square product", {
    type: "log", tickvals: [16, 64, 256, 1024, 4096, 16384],
  }), "TFLOP/s");
  drawCurves("collectives", axis("buffer", {
    type: "log", tickvals: [10, 15, 20, 25, 30].map((power) => 2 ** power),
    ticktext: ["1 KiB", "32 KiB", "1 MiB", "32 MiB", "1 GiB"],
  }), "bus GB/s");
});
document.getElementById("pareto").on("plotly_click", choosePoint);
