// A unit's values and lab results over time. It can be read and zoomed by mouse, keyboard and touch.

import { stamp, write } from "./dom.js";
import { axis, colour, numberTicks, plotIn, upAxis } from "./plots.js";
import { pointsOf, valueRange, wholeRange } from "./points.js";
import { clock, number, precise, spaced } from "./words.js";

const HINT = "Point, touch or use ← → to read a value. Drag, pinch or use + − to zoom.";
const LAB_HINT = `${HINT} Page Up and Down go to lab results.`;
const DAY = "\n{YYYY}-{MM}-{DD}";
// For each size of step, in milliseconds: the tick's text, and what it gains when the year, month or day changes.
const TIME_TICKS = [
  [86400e3, "{MM}-{DD}", "\n{YYYY}", null, null, null, null, null, 1],
  [60e3, "{HH}:{mm}", DAY, null, DAY, null, null, null, 1],
  [1e3, "{HH}:{mm}:{ss}", DAY, null, DAY, null, null, null, 1],
  [1, "{HH}:{mm}:{ss}.{fff}", DAY, null, DAY, null, null, null, 1],
];
const isLearned = ({ outcome }) => outcome === "learned" || outcome === "corrected";

export class Trend {
  #points = [];
  #whole = [0, 1];
  #zoom = null; // null follows the newest values
  #place = null; // of the point that is read out
  #past;
  #plot;
  #fingers = new Map();

  constructor(parent, name) {
    this.parts = stamp("trend");
    parent.replaceWith(this.parts.root);
    this.parts.plot.setAttribute("aria-label", `Chart of ${name}. ${LAB_HINT}`);
    this.#listen();
  }

  show(past) {
    if (past === this.#past) return;
    if (past?.is_timed !== this.#past?.is_timed) this.destroy();
    this.#past = past;
    const points = (this.#points = past ? pointsOf(past) : []);
    this.parts.root.hidden = !points.length;
    if (!points.length) return;
    this.#whole = wholeRange(points, past.places.at(-1), past.is_timed ? 1000 : 4);
    const edge = (side) => points.map(({ value, spread }) => (value == null ? value : spread && value + side * spread));
    const labels = points.flatMap((point) => point.labels);
    this.parts.bandName.hidden = !points.some((point) => point.spread != null);
    this.parts.labName.hidden = !labels.some(isLearned);
    this.parts.unlearnedName.hidden = labels.every(isLearned);
    this.parts.doubtName.hidden = points.every(({ quality = "good" }) => quality === "good");
    this.#plot ??= this.#newPlot(past.is_timed);
    this.#plot.setData([points.map((point) => point.place), points.map((point) => point.value), edge(1), edge(-1)], false);
    this.#zoomTo(this.#zoom);
  }

  destroy() {
    this.#plot?.destroy();
    this.#plot = undefined;
  }

  get #range() {
    return this.#zoom ?? this.#whole;
  }

  #visible() {
    const [low, high] = this.#range;
    return this.#points.filter(({ place }) => place >= low && place <= high);
  }

  #newPlot(isTimed) {
    const bound = { width: 0, points: { show: false } };
    return plotIn(this.parts.plot, {
      ms: 1,
      padding: [8, 34, 0, 0],
      cursor: { x: false, y: false, points: { show: false }, drag: { setScale: false, dist: 6 }, bind: { dblclick: () => null } },
      scales: { x: { time: isTimed, auto: false }, y: { auto: false } },
      axes: [axis({ values: isTimed ? TIME_TICKS : numberTicks, gap: 9, size: isTimed ? 44 : 28, space: 84, label: isTimed ? undefined : "record" }), upAxis()],
      // uPlot draws the points themselves where they are far apart, or stand alone between gaps.
      series: [{}, { stroke: colour("accent"), width: 1.6, points: { size: 4, fill: colour("accent"), filter: lonePoints } }, bound, bound],
      bands: [{ series: [2, 3], fill: colour("accent", 0.18) }],
      hooks: {
        draw: [(plot) => this.#drawMarks(plot)],
        setSelect: [(plot) => {
          const { left, width } = plot.select;
          if (width) this.#zoomTo([plot.posToVal(left, "x"), plot.posToVal(left + width, "x")]);
          plot.setSelect({ width: 0, height: 0 }, false);
        }],
      },
    }, [[], [], [], []]);
  }

  #zoomTo(range) {
    const [first, last] = this.#whole;
    const width = range && Math.max(range[1] - range[0], this.#past.is_timed ? 10 : 4);
    const low = range && Math.min(Math.max(range[0], first), last - width);
    this.#zoom = range && width < last - first ? [low, low + width] : null;
    this.parts.all.disabled = this.parts.wider.disabled = this.parts.earlier.disabled = this.parts.later.disabled = !this.#zoom;
    const [min, max] = valueRange(this.#visible());
    this.#plot.batch(() => {
      this.#plot.setScale("x", { min: this.#range[0], max: this.#range[1] });
      this.#plot.setScale("y", { min, max });
    });
    this.#describe();
  }

  #zoomBy(factor, about = this.#place ?? this.#range[1]) {
    this.#zoomTo(this.#range.map((end) => about + factor * (end - about)));
  }

  #panBy(share) {
    const [low, high] = this.#range;
    this.#zoomTo([low, high].map((end) => end + share * (high - low)));
  }

  #read(point) {
    this.#place = point?.place ?? null;
    const [low, high] = this.#range;
    const isOutside = point && (point.place < low || point.place > high);
    this.#panBy(isOutside ? (point.place - (low + high) / 2) / (high - low) : 0);
  }

  #describe() {
    const point = this.#points.find(({ place }) => place === this.#place);
    const name = (place) => (this.#past.is_timed ? clock(place) : `record ${number(Math.round(place), 12)}`);
    this.parts.readout.classList.toggle("muted", !point);
    const hint = this.#past.labels.places.length ? LAB_HINT : HINT;
    if (!point) return write(this.parts, { readout: this.#zoom ? `From ${name(this.#zoom[0])} to ${name(this.#zoom[1])}` : hint });
    const { value, spread, quality, reason, labels } = point;
    const served = `${precise(value, spread)}${spread ? ` ± ${number(spread, 2)}` : ""}, ${spaced(quality ?? "")}${reason ? `: ${reason}` : ""}`;
    const results = labels.map(({ label, outcome }) => `lab result ${number(label, 7)}${outcome === "learned" ? "" : ` (${spaced(outcome)})`}`);
    return write(this.parts, { readout: [name(point.place), ...(quality ? [served] : []), ...results].join(" · ") });
  }

  #drawMarks(plot) {
    const { ctx, bbox } = plot;
    const [pixel, bottom, points] = [devicePixelRatio, bbox.top + bbox.height, this.#visible()];
    const [lab, accent, warn, card] = ["lab", "accent", "warn", "card"].map((name) => colour(name)());
    const radius = pixel * (points.filter((point) => point.labels.length).length > bbox.width / pixel / 6 ? 1.6 : 3.2);
    let isAnyBeyond = false;
    const mark = (x, value, ink, isHollow, isOnlyIfBeyond) => {
      const y = plot.valToPos(value, "y", true);
      const side = y < bbox.top ? 1 : y > bottom ? -1 : 0;
      if (isOnlyIfBeyond && !side) return;
      isAnyBeyond ||= Boolean(side);
      const tip = side > 0 ? bbox.top : bottom;
      ctx.beginPath();
      if (side) for (const [dx, dy] of [[0, 0], [5, 8], [-5, 8], [0, 0]]) ctx.lineTo(x + dx * pixel, tip + side * dy * pixel);
      else ctx.arc(x, y, radius, 0, 7);
      Object.assign(ctx, { fillStyle: isHollow ? card : ink, strokeStyle: ink, lineWidth: 1.2 * pixel });
      ctx.fill();
      ctx.stroke();
    };
    ctx.save();
    for (const { place, value, quality = "good", labels } of points) {
      const x = plot.valToPos(place, "x", true);
      ctx.fillStyle = warn;
      if (quality !== "good") ctx.fillRect(x - pixel, bottom + pixel, 2 * pixel, 4 * pixel);
      if (place === this.#place) ctx.fillRect(x - pixel / 2, bbox.top, pixel, bbox.height);
      if (value != null) mark(x, value, accent, false, place !== this.#place);
      for (const label of labels) mark(x, label.label, lab, !isLearned(label));
    }
    ctx.restore();
    this.parts.beyondName.hidden = !isAnyBeyond;
  }

  #placeAt(clientX) {
    return this.#plot.posToVal(clientX - this.#plot.over.getBoundingClientRect().left, "x");
  }

  // A lab result within a few pixels wins, or nobody could hit it among a thousand values.
  #nearest(clientX) {
    const place = this.#placeAt(clientX);
    const distance = (point) => Math.abs(point.place - place) - (point.labels.length > 0) * (this.#placeAt(clientX + 5) - place);
    return this.#visible().filter((point) => !point.isGap).reduce((best, point) => (!best || distance(point) < distance(best) ? point : best), null);
  }

  #step(count, isWanted = () => true) {
    const points = this.#points.filter((point) => !point.isGap && isWanted(point));
    const from = this.#place ?? this.#range[1];
    const ahead = count < 0 ? points.filter(({ place }) => place < from).reverse() : points.filter(({ place }) => place > from);
    const point = ahead[Math.min(Math.abs(count), ahead.length) - 1] ?? (this.#place === null ? points.at(-1) : null);
    if (point) this.#read(point);
  }

  #listen() {
    const { plot, readout, earlier, later, closer, wider, all } = this.parts;
    const reset = () => {
      this.#place = null;
      this.#zoomTo(null);
    };
    const hasLabel = (point) => point.labels.length > 0;
    const keys = {
      ArrowLeft: (far) => this.#step(far ? -20 : -1), ArrowRight: (far) => this.#step(far ? 20 : 1),
      PageUp: () => this.#step(-1, hasLabel), PageDown: () => this.#step(1, hasLabel),
      Home: () => this.#step(-Infinity), End: () => this.#step(Infinity),
      "+": () => this.#zoomBy(0.5), "=": () => this.#zoomBy(0.5), "-": () => this.#zoomBy(2), Escape: reset,
    };
    [earlier.onclick, later.onclick] = [() => this.#panBy(-0.5), () => this.#panBy(0.5)];
    [closer.onclick, wider.onclick, all.onclick, plot.ondblclick] = [keys["+"], keys["-"], reset, reset];
    plot.onkeydown = (event) => {
      if (!keys[event.key] || event.ctrlKey || event.metaKey || event.altKey) return;
      event.preventDefault();
      readout.ariaLive = "polite";
      keys[event.key](event.shiftKey);
    };
    plot.addEventListener("wheel", (event) => {
      if (!event.ctrlKey) return; // as a touchpad's pinch is; a plain wheel scrolls the page
      event.preventDefault();
      this.#zoomBy(Math.exp(event.deltaY / 200), this.#placeAt(event.clientX));
    });
    plot.onpointerdown = plot.onpointermove = (event) => {
      const before = [...this.#fingers.values()];
      if (event.pointerType === "touch") this.#fingers.set(event.pointerId, event.clientX);
      readout.ariaLive = "off";
      if (this.#fingers.size < 2) this.#read(this.#nearest(event.clientX));
      else if (before.length > 1) this.#pinch(before, [...this.#fingers.values()]);
    };
    plot.onpointerup = plot.onpointercancel = (event) => this.#fingers.delete(event.pointerId);
    plot.onpointerleave = (event) => event.pointerType === "mouse" && this.#read(null);
  }

  // What lay under each finger stays under it.
  #pinch(before, after) {
    const factor = (before[1] - before[0]) / (after[1] - after[0]);
    if (!(factor > 0 && Math.abs(after[1] - after[0]) > 10)) return;
    const [held, now] = [this.#placeAt(before[0]), this.#placeAt(after[0])];
    this.#place = null;
    this.#zoomTo(this.#range.map((end) => held + factor * (end - now)));
  }
}

function lonePoints(plot, series, areAllShown) {
  const values = plot.data[series];
  return areAllShown ? null : [...values.keys()].filter((at) => values[at] != null && values[at - 1] == null && values[at + 1] == null);
}
