// Draws each element that has a `data-figure`, and draws it again when a live page has changed that.
"use strict";

{
  const drawn = new WeakMap();
  // Its bar of buttons covers the legend, and one of them would upload the results. Dragging zooms without it.
  const config = { responsive: true, displayModeBar: false };
  const look = () => ({
    margin: { t: 20, r: 16, b: 52, l: 56 },
    font: { family: "system-ui, sans-serif", size: 12, color: "#1c2733" },
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
    paper_bgcolor: "rgba(0,0,0,0)",
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom", // a finger must scroll the page
    uirevision: "kept", // a zoom outlasts new points
  });

  const drawAll = async () => {
    for (const plot of document.querySelectorAll("[data-figure]")) {
      if (drawn.get(plot) === plot.dataset.figure) continue;
      drawn.set(plot, plot.dataset.figure);
      const { data, layout } = JSON.parse(plot.dataset.figure);
      await Plotly.react(plot, data, { ...look(), ...layout }, config);
      await new Promise((resolve) => setTimeout(resolve)); // the page stays usable meanwhile
    }
  };
  document.addEventListener("refreshed", drawAll);
  drawAll();
}
