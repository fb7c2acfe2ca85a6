const palette = [
  "#2f6db5", "#e8820c", "#2e9e5b", "#d1403a", "#8a5fc0", "#8c5a44", "#e06fb8", "#6b7580", "#b5b520", "#1cb3c8",
  "#9dbfe6", "#f7c083", "#98d8ac", "#f0a09b", "#c6b1e0", "#c4a193", "#f3bfde", "#c3cad4", "#dcdc8f", "#9edae5",
];
const config = { responsive: true, displayModeBar: false };

function draw(id, data, layout) {
  const axis = { automargin: true, gridcolor: "#edf0f3", zerolinecolor: "#d5dae0" };
  const font = { family: "system-ui, sans-serif", size: 12, color: "#1f2630" };
  const template = { layout: { xaxis: axis, yaxis: axis, font, margin: { l: 50, r: 10, t: 20, b: 40 } } };
  return Plotly.react(id, data, { template, ...layout }, config);
}

function traces(colouring, dimensions) {
  // With one component, the row number stands in for the second.
  const [x, y = points.rows, z] = points.scores;
  const trace = (chosen, marker, name) => {
    const pick = (values) => values.filter((_, i) => chosen(i));
    return {
      type: dimensions === 3 ? "scatter3d" : "scatter",
      mode: "markers",
      x: pick(x), y: pick(y), z: dimensions === 3 ? pick(z) : undefined,
      hovertext: pick(points.hover), hoverinfo: "text", name,
      marker: { size: dimensions === 3 ? 2.2 : 5, opacity: 0.8, ...marker },
    };
  };
  if (colouring.categories) {
    return colouring.categories.map((name, c) => trace((i) => colouring.values[i] === c, { color: palette[c] }, name));
  }
  const colorbar = { thickness: 10, outlinewidth: 0 };
  return [trace(() => true, { color: colouring.values, colorscale: "Viridis", showscale: dimensions === 2, colorbar })];
}

function drawPoints() {
  const colouring = points.colourings[document.getElementById("colouring").selectedIndex];
  const [xaxis, yaxis = { title: { text: "row" } }, zaxis] = points.titles.map((text) => ({ title: { text } }));
  const legend = { itemsizing: "constant" };
  const drawn = [draw("flat", traces(colouring, 2), { height: 460, xaxis, yaxis, legend })];
  if (zaxis) {
    const axes = structuredClone({ xaxis: { title: xaxis.title }, yaxis: { title: yaxis.title }, zaxis });
    const scene = { ...axes, aspectmode: "cube", camera: { eye: { x: 1.5, y: -1.5, z: 0.9 }, center: { x: 0, y: 0, z: -0.22 } } };
    drawn.push(draw("deep", traces(colouring, 3), { height: 460, scene, showlegend: false, margin: { l: 0, r: 0, t: 0, b: 0 } }));
  }
  return drawn;
}

document.getElementById("colouring").addEventListener("change", drawPoints);
const drawn = Object.entries(figures).map(([id, figure]) => draw(id, figure.data, figure.layout));
Promise.all([...drawn, ...drawPoints()]).then(() => (document.body.dataset.drawn = "yes"));
