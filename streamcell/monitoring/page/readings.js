// The metrics of the last two minutes, for rates.

import { duration } from "./words.js";

const SECONDS_KEPT = 120;
const READINGS_PER_RATE = 5;

let readings = [];

export function addReading({ now, values }) {
  const reading = {
    seconds: now / 1000,
    values: new Map(values.map(([series, value]) => [series.join("\n"), value])),
    buckets: Map.groupBy(values.filter(([[name]]) => name === "latency_seconds_bucket"), ([[, flow]]) => flow),
  };
  // Counts from before a restart are no base for a rate.
  const start = (each) => each.seconds - each.values.get("uptime_seconds");
  const isOfThisRun = (each) => Math.abs(start(each) - start(reading)) < 2 && each.values.size === reading.values.size;
  readings = [...readings.filter((each) => isOfThisRun(each) && each.seconds > reading.seconds - SECONDS_KEPT), reading];
}

const valueIn = (reading, series) => reading.values.get(series.join("\n"));
export const latest = (...series) => valueIn(readings.at(-1), series);

function between(before, after, series) {
  return Math.max(0, valueIn(after, series) - valueIn(before, series)) / (after.seconds - before.seconds);
}

// Over the last few readings if each has brought something. A slow plant needs a minute, and has no rate until then.
export function rate(...series) {
  const last = readings.slice(-READINGS_PER_RATE);
  if (last.length > 2 && last.slice(1).every((each, at) => between(last[at], each, series) > 0)) return between(last[0], last.at(-1), series);
  return last.at(-1).seconds - readings[0].seconds < 60 ? NaN : between(readings[0], last.at(-1), series);
}

export const levels = (...series) => readings.map((each) => valueIn(each, series));
export const rates = (...series) => readings.slice(1).map((each, at) => between(readings[Math.max(0, at - 2)], each, series) || 0);

export function slowestPercent(flow) {
  const before = readings[0].buckets.get(flow);
  const counts = readings.at(-1).buckets.get(flow)?.map(([series, count], at) => [series[2], count - (before?.[at][1] ?? 0)]);
  const total = counts?.at(-1)[1];
  if (!(total > 0)) return "–";
  const [bound] = counts.find(([, count]) => count >= 0.99 * total);
  return bound === "+Inf" ? `> ${duration(counts.at(-2)[0])}` : `≤ ${duration(bound)}`;
}
