// Draws time and expense against the number of GPUs.
function drawSeries(id, [name, values], color, scale, shapes) {
  const trace = {
    x: data.devices, y: values, mode: "lines+markers", marker: { size: 9, color }, text: data.plans,
    hovertemplate: `%{x:,} GPUs: %{y:,.3r} ${name}<br>%{text}<extra></extra>`, showlegend: false,
  };
  const xaxis = axis("GPUs", { type: "log", tickvals: spaced(id), tickangle: 0, tickformat: "," });
  draw(id, [trace], { xaxis, yaxis: axis(name, scale), shapes });
}

// The counts whose labels have room, as those near a deadline may not.
function spaced(id) {
  const span = Math.log(data.devices.at(-1) / data.devices[0]);
  const least = span * 44 / (document.getElementById(id).clientWidth - 110);
  const kept = [];
  for (const count of data.devices) {
    if (!kept.length || Math.log(count / kept.at(-1)) >= least) kept.push(count);
  }
  return kept;
}

const times = [...data.series[0][1], data.deadline ?? data.series[0][1][0]];
const range = [Math.min(...times) / 1.5, Math.max(...times) * 1.5].map(Math.log10);
inEachTheme(() => {
  const deadline = data.deadline ? [limit("deadline", "y", data.deadline)] : [];
  const scale = { type: "log", dtick: "D2", range, tickformat: ",~r", minorloglabels: "complete" };
  drawSeries("time", data.series[0], colour("blue"), scale, deadline);
  drawSeries("expense", data.series[1], colour("orange"), { rangemode: "tozero" }, []);
});
