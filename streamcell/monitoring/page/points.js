// A unit's past as the points of its trend, and the ranges that show them best.

import { Z_95 } from "./words.js";

// So many missed scans break the line.
const GAP_SCANS = 5;

export const quantile = (sorted, share) => sorted[Math.round(share * (sorted.length - 1))];

// In order of place. A point has a value, labels, or neither: then it marks a gap.
export function pointsOf(past) {
  const points = new Map();
  const at = (place) => points.get(place) ?? points.set(place, { place, labels: [] }).get(place);
  past.places.forEach((place, row) => {
    const [value, spread] = [past.value[row], past.deviation[row] === null ? null : Z_95 * past.deviation[row]];
    Object.assign(at(place), { value, spread, quality: past.quality_names[past.quality[row]], reason: past.reasons[past.reason[row]] });
  });
  const scans = Float64Array.from(points.keys()).sort();
  const steps = scans.slice(1).map((place, row) => place - scans[row]);
  const usual = quantile(steps.toSorted(), 0.5);
  steps.forEach((step, row) => step > GAP_SCANS * usual && Object.assign(at(scans[row] + usual), { value: null, isGap: true }));
  // Labels outlive values. In a fast stream they would squeeze the values into a sliver.
  const first = scans[0] - 3 * (scans.at(-1) - scans[0]);
  past.labels.places.forEach((place, row) => {
    const [label, served, outcome] = ["label", "value", "outcome"].map((name) => past.labels[name][row]);
    if (place !== null && label !== null && !(place < first)) at(place).labels.push({ label, served, outcome });
  });
  return [...points.values()].sort((one, other) => one.place - other.place);
}

// All the points, less any whose clock is far from the others'. The newest is always within it.
export function wholeRange(points, newest, least) {
  const places = points.map((point) => point.place);
  const [early, late] = [quantile(places, 0.03), quantile(places, 0.97)];
  const near = places.filter((place) => place >= early - 4 * (late - early) && place <= late + 4 * (late - early));
  const [low, high] = [Math.min(near[0], newest ?? Infinity), Math.max(near.at(-1), newest ?? -Infinity)];
  const margin = Math.max(0.01 * (high - low), (least - (high - low)) / 2);
  return [low - margin, high + margin];
}

// What is trusted sets the scale. The rest widens it only if it is near, and else is marked at the edge.
export function valueRange(points) {
  const [trusted, others] = [[], []];
  for (const { value, spread, quality, labels } of points) {
    if (value != null) (quality === "good" ? trusted : others).push(value - (quality === "good") * spread, value + (quality === "good") * spread);
    for (const { label, outcome } of labels) (outcome === "learned" ? trusted : others).push(label);
  }
  const core = Float64Array.from(trusted.length > 20 ? trusted : [...trusted, ...others]).sort();
  if (!core.length) return [0, 1];
  const [from, to] = [quantile(core, 0.02), quantile(core, 0.98)];
  const reach = 4 * (to - from) || Infinity;
  const near = Float64Array.from([...trusted, ...others].filter((value) => value >= from - reach && value <= to + reach)).sort();
  const margin = 0.08 * (near.at(-1) - near[0]) || 0.05 * Math.abs(near[0]) || 1;
  return [near[0] - margin, near.at(-1) + margin];
}
