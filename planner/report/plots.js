// What the pages' plots share. Plotly reads its labels as markup, so no user's text goes into one.
"use strict";

const data = JSON.parse(document.getElementById("data").textContent);

// One of the style sheet's colours, in the theme that the system has now.
function colour(name) {
  return getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
}

function inEachTheme(drawAll) {
  drawAll();
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawAll);
}

function axis(title, more = {}) {
  const look = { gridcolor: colour("grid"), zeroline: false, automargin: true };
  return { title: { text: title, standoff: 8 }, ...look, ...more };
}

// A dotted line across the plot, where the axis `along` is at `at`.
function limit(name, along, at) {
  const across = along === "x" ? "y" : "x";
  return {
    type: "line", name, showlegend: Boolean(name), line: { color: colour("red"), width: 1.5, dash: "dot" },
    [`${along}0`]: at, [`${along}1`]: at,
    [`${across}ref`]: "paper", [`${across}0`]: 0, [`${across}1`]: 1,
  };
}

function draw(id, traces, layout) {
  const common = {
    font: { family: "system-ui, sans-serif", size: 12, color: colour("ink") },
    paper_bgcolor: colour("card"),
    plot_bgcolor: colour("card"),
    margin: { l: 50, r: 10, t: 30, b: 25 },
    showlegend: true,
    legend: { orientation: "h", font: { size: 11 }, x: 0, y: 1.01, yanchor: "bottom", traceorder: "normal" },
    hovermode: "closest",
  };
  const config = { displayModeBar: false, responsive: true, showTips: false };
  Plotly.react(id, traces, { ...common, ...layout }, config);
}

