// What all the uPlot charts share, and the two small ones: a sparkline and the map of a model's regions.

import { number, precise } from "./words.js";

const FONT = "11px system-ui, sans-serif";
const HEAT = [[22, 42, 84], [17, 86, 128], [17, 134, 148], [84, 180, 146], [206, 220, 120]];

// A canvas cannot read the style sheet's light-dark(), but an element can.
export function colour(name, opacity = 1) {
  return () => {
    const probe = document.getElementById("zone");
    probe.style.borderColor = `var(--${name})`;
    return getComputedStyle(probe).borderColor.replace("rgb(", "rgba(").replace(")", `, ${opacity})`);
  };
}

export const axis = (own = {}) => ({
  stroke: colour("muted"), font: FONT, labelFont: FONT, labelSize: 16,
  grid: { stroke: colour("line"), width: 1 }, ticks: { show: false }, ...own,
});

export const numberTicks = (_plot, ticks, _axis, _space, step) =>
  ticks.map((tick) => (Math.abs(tick) < step / 1e6 ? "0" : precise(tick, step / 10, 4, false)));

// As wide as its longest number.
export const upAxis = (own) => axis({
  values: numberTicks, size: (_plot, texts) => 14 + 6.6 * Math.max(3, ...(texts ?? []).map((text) => text.length)), ...own,
});

// A chart that fills `box`, also when that changes its size.
export function plotIn(box, options, data) {
  const size = () => ({ width: box.clientWidth, height: box.clientHeight });
  const plot = new uPlot({ ...size(), legend: { show: false }, ...options }, data, box);
  const observer = new ResizeObserver(() => box.clientWidth && plot.setSize(size()));
  observer.observe(box);
  (plot.hooks.destroy ??= []).push(() => observer.disconnect());
  return plot;
}

export function sparkline(box) {
  const plot = plotIn(box, {
    cursor: { show: false },
    axes: [{ show: false }, { show: false }],
    scales: { x: { time: false }, y: { range: (_plot, _low, high) => [0, 1.15 * high || 1] } },
    series: [{}, { stroke: colour("accent"), fill: colour("accent", 0.2), points: { show: false } }],
  }, [[], []]);
  return { show: (values) => plot.setData([[...values.keys()], values]), destroy: () => plot.destroy() };
}

// `rows` run from the bottom up. Returns the least and greatest value.
export function paint(canvas, rows) {
  const finite = rows.flat().filter(Number.isFinite);
  const [low, high] = [Math.min(...finite), Math.max(...finite)];
  [canvas.width, canvas.height] = [rows[0].length, rows.length];
  const pixels = rows.toReversed().flat().flatMap((value) => {
    if (value === null) return [128, 128, 128, 60];
    const place = ((value - low) / (high - low || 1)) * (HEAT.length - 1.001);
    const [stop, share] = [Math.floor(place), place % 1];
    return [...HEAT[stop].map((part, channel) => part + share * (HEAT[stop + 1][channel] - part)), 255];
  });
  canvas.getContext("2d").putImageData(new ImageData(Uint8ClampedArray.from(pixels), canvas.width), 0, 0);
  return [low, high];
}

export class RegionMap {
  #surface = document.createElement("canvas");
  #map;
  #plot;

  constructor(box) {
    this.box = box;
  }

  // Returns the surface's least and greatest value.
  show(map) {
    const names = map.names.join("\n");
    if (names !== this.#map?.names.join("\n")) this.destroy();
    this.#map = map;
    const range = paint(this.#surface, map.surface);
    const span = (place) => () => this.#map.ranges[place] ?? [0, 1];
    this.#plot ??= plotIn(this.box, {
      cursor: { show: false },
      scales: { x: { time: false, range: span(0) }, y: { range: span(1) } },
      axes: [axis({ label: map.names[0], values: numberTicks, size: 24, space: 80 }), upAxis({ label: map.names[1], show: map.names.length > 1 })],
      series: [{}, { paths: () => null, points: { show: false } }],
      hooks: { draw: [(plot) => this.#draw(plot)] },
    }, [[], []]);
    this.#plot.setData([span(0)(), span(1)()]);
    this.box.setAttribute("aria-label", `Map over ${map.names.join(" and ")}, from ${number(range[0])} to ${number(range[1])}`);
    return range;
  }

  #draw(plot) {
    const { ctx, bbox } = plot;
    const at = (across, up) => [plot.valToPos(across, "x", true), plot.valToPos(up, "y", true)];
    ctx.save();
    ctx.drawImage(this.#surface, bbox.left, bbox.top, bbox.width, bbox.height);
    Object.assign(ctx, { strokeStyle: "#ffffffcc", fillStyle: "#ff8a24", lineWidth: devicePixelRatio });
    for (const [[x1, y1 = 0], [x2, y2 = 1]] of this.#map.boxes) {
      const [[left, top], [right, bottom]] = [at(x1, y2), at(x2, y1)];
      ctx.strokeRect(left, top, right - left, bottom - top);
    }
    if (this.#map.point) {
      ctx.beginPath();
      ctx.arc(...at(this.#map.point[0], this.#map.point[1] ?? 0.5), 5 * devicePixelRatio, 0, 7);
      ctx.fill();
      ctx.stroke();
    }
    ctx.restore();
  }

  destroy() {
    this.#plot?.destroy();
    this.#plot = undefined;
  }
}
