// The plots of loss against the float model.
function drawAccuracy(losses, curve) {
  const { colour, asText, layout, config } = charts;
  const suspects = document.getElementById("suspects");
  if (!suspects) return;

  const x = losses.map((_, index) => index);
  const dots = (name, which, marker) => ({
    name, x, y: losses.map((loss) => loss.sqnr[which]), mode: "markers", marker,
    hoverinfo: "text", hovertext: losses.map((loss) => asText(`${loss.place}: ${loss.words}`)),
  });
  Plotly.react("sensitivity", [
    dots("the layer", 0, { color: colour("faint"), size: 14, symbol: "circle-open" }),
    dots("its weights", 1, { color: colour("accumulated"), size: 8, symbol: "square" }),
    dots("its activations", 2, { color: colour("local"), size: 8 }),
  ], layout({
    xaxis: { tickvals: x, ticktext: losses.map((loss) => asText(loss.place.slice(-28))) },
    yaxis: { title: { text: "SQNR (dB)" } },
  }), config);

  function figure(caption) {
    const made = suspects.appendChild(document.createElement("figure"));
    made.appendChild(document.createElement("figcaption")).textContent = caption;
    return made.appendChild(document.createElement("div"));
  }

  suspects.querySelectorAll("figure > div").forEach((plot) => Plotly.purge(plot));
  suspects.replaceChildren();
  const shown = losses.filter((loss) => loss.range).slice(0, 6);
  const searched = curve.length ? figure("Score against size, for each mix that was tried") : null;
  const plots = shown.map((loss) => figure(`${loss.place}: float values, and the range that is kept`));
  if (searched) {
    Plotly.react(searched, [{
      x: curve.map(([, size]) => size / 2 ** 20), y: curve.map(([score]) => score),
      mode: "markers", marker: { color: colour("local"), size: 8 },
    }], layout({ xaxis: { title: { text: "weights (MiB)", standoff: 6 } } }), config);
  }
  shown.forEach(({ range: { needed, representable, counts } }, index) => {
    const width = (needed[1] - needed[0]) / counts.length;
    Plotly.react(plots[index], [{
      type: "bar", x: counts.map((_, bin) => needed[0] + (bin + 0.5) * width), y: counts,
      marker: { color: colour("local") },
    }], layout({
      yaxis: { type: "log", dtick: 1 },
      shapes: [{
        type: "rect", x0: representable[0], x1: representable[1], yref: "paper", y0: 0, y1: 1,
        fillcolor: colour("accumulated"), opacity: 0.2, line: { width: 0 }, layer: "below",
      }],
    }), config);
  });
}
