// The plots. Colours come from the style sheet, so they are drawn again when the theme changes.
const charts = (() => {
  const config = { displayModeBar: false, responsive: true };

  function colour(name) {
    const probe = document.body.appendChild(document.createElement("span"));
    probe.style.color = `var(--${name})`;
    const value = getComputedStyle(probe).color;
    probe.remove();
    return value;
  }

  // Plotly reads tags and entities in its labels.
  const asText = (words) => words.replace(/[&<>]/g, (c) => `&#${c.charCodeAt(0)};`);

  function layout({ xaxis, yaxis, ...rest }) {
    const axis = { gridcolor: colour("line"), zeroline: false, automargin: true };
    return {
      paper_bgcolor: "transparent",
      plot_bgcolor: "transparent",
      font: { color: colour("faint"), family: "system-ui, sans-serif" },
      margin: { l: 10, r: 10, t: 6, b: 10 },
      legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
      xaxis: { ...axis, showgrid: false, ...xaxis },
      yaxis: { ...axis, ...yaxis },
      ...rest,
    };
  }

  function overview(rows, describe, onPick) {
    const finite = rows.flatMap((r) => [r.local.sqnr, r.accumulated.sqnr, r.noise_floor]).filter(Number.isFinite);
    const step = 20;
    const top = step * (Math.ceil(finite.reduce((a, b) => Math.max(a, b), 0) / step) + 1);
    const bottom = step * (Math.floor(finite.reduce((a, b) => Math.min(a, b), step) / step) - 1);
    const height = (sqnr) => (Number.isNaN(sqnr) ? null : Math.max(bottom, Math.min(top, sqnr)));
    const ticks = [];
    for (let tick = bottom + step; tick < top; tick += step) ticks.push(tick);
    const shown = ticks.filter((tick) => tick % (step * Math.ceil(ticks.length / 9)) === 0);
    const series = (some, sqnrOf) => ({ x: some.map((r) => r.index), y: some.map((r) => height(sqnrOf(r))) });
    const points = (name, some, marker) => ({
      ...series(some, (r) => r.local.sqnr),
      name,
      mode: some.length > 1000 ? "lines" : "markers", // Thousands of markers are slow to draw.
      line: { color: marker.color, width: 1 },
      marker,
      hoverinfo: "text",
      hovertext: some.map((r) => describe(r).map(asText).join("<br>")),
    });
    const line = { mode: "lines", hoverinfo: "skip" };
    const traces = [
      {
        ...series(rows.filter((r) => Number.isFinite(r.noise_floor)), (r) => r.noise_floor),
        ...line,
        name: "noise floor",
        line: { color: colour("faint"), width: 1, dash: "dot", shape: "hvh" },
      },
      { ...series(rows, (r) => r.accumulated.sqnr), ...line, name: "accumulated", line: { color: colour("accumulated"), width: 2 } },
      points("local", rows.filter((r) => r.status !== "wrong"), { color: colour("local"), size: rows.length > 300 ? 4 : 7 }),
      points("local, wrong", rows.filter((r) => r.status === "wrong"), { color: colour("faulty"), size: 13, symbol: "x" }),
    ];
    const plot = document.getElementById("overview");
    Plotly.react(plot, traces, layout({
      hovermode: "closest",
      xaxis: { title: { text: "row, in the order of the graph", standoff: 6 } },
      yaxis: {
        title: { text: "SQNR (dB)" },
        range: [bottom - 6, top + 6],
        tickvals: [bottom, ...shown, top],
        ticktext: ["\u2212\u221e", ...shown.map(String), "exact"],
      },
    }), config);
    plot.removeAllListeners("plotly_click");
    plot.on("plotly_click", (event) => onPick(rows[event.points[0].x]));
  }

  function detail(found) {
    const width = (found.high - found.low) / found.reference_counts.length;
    const x = found.reference_counts.map((_, bin) => found.low + (bin + 0.5) * width);
    Plotly.react("histogram", [
      { type: "bar", name: "PyTorch", x, y: found.reference_counts, marker: { color: colour("faint") } },
      { type: "bar", name: "runtime", x, y: found.actual_counts, marker: { color: colour("local") } },
    ], layout({ yaxis: { type: "log", dtick: 1 } }), config);

    const errors = found.channel_errors.map(Number);
    const largest = Math.max(0, ...errors.filter(Number.isFinite)) || 1;
    Plotly.react("channels", [{
      type: "bar",
      x: errors.map((_, bar) => bar * found.channels_per_bar),
      y: errors.map((error) => Math.min(error, largest)),
      hovertext: errors.map((error) => (Number.isFinite(error) ? String(error) : "NaN or Inf")),
      hoverinfo: "x+text",
      marker: { color: errors.map((error) => colour(Number.isFinite(error) ? "local" : "faulty")) },
    }], layout({ yaxis: { rangemode: "nonnegative", exponentformat: "e" } }), config);
  }

  return { overview, detail, colour, asText, layout, config };
})();
