const config = { responsive: true, displayModeBar: false };
const phone = matchMedia("(max-width: 779px)");
const choice = document.getElementById("colouring");

function coloured([all], hasScale) {
  return colourings[choice.selectedIndex].map(({ at, name, marker }) => {
    const pick = (values) => values && at.map((i) => values[i]);
    const own = { x: pick(all.x), y: pick(all.y), z: pick(all.z), hovertext: pick(all.hovertext) };
    return { ...all, ...own, name, marker: { ...all.marker, ...marker, showscale: hasScale && marker.showscale } };
  });
}

function drawAll() {
  return Object.entries(figures).map(([id, figure]) => {
    const layout = structuredClone((phone.matches && figure.narrow) || figure.layout);
    const data = id === "flat" || id === "deep" ? coloured(figure.data, id === "flat") : figure.data;
    return Plotly.react(id, data, { template, ...layout }, config);
  });
}

choice?.addEventListener("change", drawAll);
phone.addEventListener("change", drawAll);
Promise.all(drawAll()).then(() => (document.body.dataset.drawn = "yes"));
