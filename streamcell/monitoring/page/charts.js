// Draws into SVG and canvas elements. Text goes in as text nodes, never as markup.

const Z_95 = 1.96;
const COLOURS = [[22, 42, 84], [17, 86, 128], [17, 134, 148], [84, 180, 146], [206, 220, 120]];

export function number(value, digits = 4, keepsZeros = false) {
  if (!Number.isFinite(value)) return "–";
  const size = Math.abs(value);
  if (size >= 1e12 || (size > 0 && size < 1e-4)) return value.toExponential(digits - 1);
  if (size >= 10 ** digits) return value.toLocaleString("en", { maximumFractionDigits: 0 });
  return value.toLocaleString("en", { minimumSignificantDigits: keepsZeros ? digits : 1, maximumSignificantDigits: digits });
}

function shape(tag, attributes, text = "") {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return element;
}

function scale([low, high], [from, to]) {
  return (value) => from + ((value - low) / (high - low || 1)) * (to - from);
}

function extent(values) {
  const finite = values.filter(Number.isFinite);
  if (!finite.length) return [0, 1];
  const [low, high] = [Math.min(...finite), Math.max(...finite)];
  const margin = (high - low) * 0.08 || Math.abs(high) * 0.05 || 1;
  return [low - margin, high + margin];
}

function ticks([low, high], count) {
  const rough = (high - low) / count;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const first = Math.ceil(low / step);
  const length = Math.min(Math.floor(high / step) - first + 1, count + 1) || 0;
  const digits = Math.min(15, Math.max(4, Math.ceil(Math.log10(Math.max(-low, high) / step)) + 1 || 0));
  return Array.from({ length }, (_, place) => (first + place) * step || 0).map((at) => [at, number(at, digits)]);
}

// The places of each unbroken stretch of numbers: a missing value is a gap, not a line across it.
function stretches(values) {
  const all = [[]];
  values.forEach((value, place) => (value === null ? all.push([]) : all.at(-1).push(place)));
  return all.filter((places) => places.length);
}

function clock(milliseconds, withDate) {
  const moment = new Date(milliseconds ?? NaN);
  if (Number.isNaN(moment.getTime())) return "";
  return withDate ? moment.toLocaleString("sv") : moment.toLocaleTimeString("sv");
}

export function sparkline(svg, values) {
  const x = scale([0, values.length - 1], [0, svg.clientWidth]);
  const y = scale([0, Math.max(...values) * 1.15], [svg.clientHeight, 0]);
  const line = values.map((value, place) => `${x(place)},${y(value)}`).join(" ");
  svg.replaceChildren(
    shape("polygon", { class: "band", points: `0,${y(0)} ${line} ${x(values.length - 1)},${y(0)}` }),
    shape("polyline", { class: "served", points: line }),
  );
}

export function seriesChart(svg, { times, served, deviations = [], actual, qualities = [] }) {
  const [width, height] = [svg.clientWidth, svg.clientHeight];
  const edge = (side) => served.map((value, at) => (value === null || deviations[at] == null ? null : value + side * Z_95 * deviations[at]));
  const [lower, upper] = [edge(-1), edge(1)];
  // A new model's interval is vast, and would flatten everything else.
  const isSettled = (_, at) => qualities[at] === "good";
  const range = extent([...served, ...actual, ...lower.filter(isSettled), ...upper.filter(isSettled)]);
  const marks = ticks(range, 5);
  const left = 14 + 7 * Math.max(3, ...marks.map(([, text]) => text.length));
  const bottom = height - 22;
  const x = scale([0, served.length - 1], [left, width - 6]);
  const unclipped = scale(range, [bottom, 6]);
  const y = (value) => Math.min(bottom, Math.max(6, unclipped(value)));
  const trace = (places, values) => places.map((at) => `${x(at).toFixed(1)},${y(values[at]).toFixed(1)}`).join(" ");

  const parts = marks.flatMap(([at, text]) => [
    shape("line", { class: "grid", x1: left, x2: width, y1: y(at), y2: y(at) }),
    shape("text", { x: left - 8, y: y(at) + 4, "text-anchor": "end" }, text),
  ]);
  for (const places of stretches(lower)) {
    parts.push(shape("polygon", { class: "band", points: `${trace(places, upper)} ${trace(places.toReversed(), lower)}` }));
  }
  for (const places of stretches(served)) {
    parts.push(shape("polyline", { class: "served", points: trace([places[0], ...places], served) }));
  }
  const radius = actual.filter((value) => value !== null).length > 80 ? 1.5 : 2.8;
  actual.forEach((value, at) => {
    if (value !== null) parts.push(shape("circle", { class: "actual", cx: x(at), cy: y(value), r: radius }));
  });
  for (const places of stretches(qualities.map((quality) => (quality === "good" ? null : 0)))) {
    const [from, to] = [x(places[0]) - 1, x(places.at(-1)) + 1];
    parts.push(shape("rect", { class: "doubt", x: from, width: to - from, y: bottom + 1, height: 4 }));
  }
  const withDate = Math.abs(Date.now() - times[0]) > 12 * 3600e3;
  for (const [share, anchor] of [[0, "start"], [0.5, "middle"], [1, "end"]]) {
    const at = Math.round(share * (served.length - 1));
    const text = clock(times[at], withDate) || (share < 1 ? `${served.length - 1 - at} records ago` : "latest");
    const hasRoom = share === 1 || (served.length > 4 && (share === 0 || width > 520));
    if (served.length && hasRoom) parts.push(shape("text", { x: share < 1 ? x(at) : width, y: height - 3, "text-anchor": anchor }, text));
  }
  if (!served.length) {
    parts.splice(0, Infinity, shape("text", { x: width / 2, y: height / 2, "text-anchor": "middle" }, "Waiting for records"));
  }

  const draw = () => {
    const at = Math.round(scale([left, width - 6], [0, served.length - 1])(svg.pointerAt));
    if (!(at >= 0 && at < served.length)) return svg.replaceChildren(...parts);
    const text = `${clock(times[at], withDate)} ${number(served[at])}, actual ${number(actual[at])} ${qualities[at] ?? ""}`;
    const isLeft = x(at) < width / 2;
    return svg.replaceChildren(
      ...parts,
      shape("line", { class: "cursor", x1: x(at), x2: x(at), y1: 0, y2: bottom }),
      shape("text", { x: x(at) + (isLeft ? 6 : -6), y: 11, "text-anchor": isLeft ? "start" : "end" }, text),
    );
  };
  svg.onpointermove = svg.onpointerleave = (event) => {
    svg.pointerAt = event.type === "pointermove" ? event.offsetX : undefined;
    draw();
  };
  draw();
}

// `rows` run from the bottom up. Returns the least and greatest value.
export function paint(canvas, rows) {
  const finite = rows.flat().filter(Number.isFinite);
  const range = [Math.min(...finite), Math.max(...finite)];
  const place = scale(range, [0, COLOURS.length - 1.001]);
  [canvas.width, canvas.height] = [rows[0].length, rows.length];
  const pixels = rows.toReversed().flat().flatMap((value) => {
    if (value === null) return [128, 128, 128, 60];
    const [stop, share] = [Math.floor(place(value)), place(value) % 1];
    return [...COLOURS[stop].map((part, channel) => part + share * (COLOURS[stop + 1][channel] - part)), 255];
  });
  canvas.getContext("2d").putImageData(new ImageData(Uint8ClampedArray.from(pixels), canvas.width), 0, 0);
  return range;
}

export function regionMap(svg, canvas, { names, ranges, boxes }, trail) {
  const marks = ranges[1] ? ticks(ranges[1], 5) : [];
  const [left, right] = [28 + 7 * Math.max(0, ...marks.map(([, text]) => text.length)), svg.clientWidth];
  const [top, bottom] = [2, svg.clientHeight - 32];
  const [x, y] = [scale(ranges[0], [left, right]), scale(ranges[1] ?? [0, 1], [bottom, top])];
  Object.assign(canvas.style, { left: `${left}px`, top: `${top}px`, width: `${right - left}px`, height: `${bottom - top}px` });
  const points = trail
    .filter((point) => !point.includes(null))
    .map(([across, up = 0.5]) => ({ cx: x(across), cy: y(up) }))
    .filter(({ cx, cy }) => cx >= left && cx <= right && cy >= top && cy <= bottom);
  svg.replaceChildren(
    ...boxes.map(([[x1, y1 = 0], [x2, y2 = 1]]) =>
      shape("rect", { class: "box", x: x(x1), y: y(y2), width: x(x2) - x(x1), height: y(y1) - y(y2) })),
    ...points.map((point, at) => shape("circle", { class: "trail", ...point, r: 1.7, opacity: (at + 1) / points.length })),
    ...points.slice(-1).map((point) => shape("circle", { class: "now", ...point, r: 5 })),
    ...ticks(ranges[0], 6).filter(([at]) => x(at) < right - 14).map(([at, text]) =>
      shape("text", { x: x(at), y: bottom + 14, "text-anchor": "middle" }, text)),
    ...marks.map(([at, text]) => shape("text", { x: left - 6, y: Math.max(10, y(at) + 4), "text-anchor": "end" }, text)),
    shape("text", { x: (left + right) / 2, y: bottom + 29, "text-anchor": "middle" }, names[0]),
    shape("text", { transform: `translate(10 ${bottom / 2}) rotate(-90)`, "text-anchor": "middle" }, names[1] ?? ""),
  );
}
