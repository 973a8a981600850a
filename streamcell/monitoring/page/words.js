// Numbers, times and qualities as the page spells them.

import { badge, element } from "./dom.js";

export const Z_95 = 1.96;

export function number(value, digits = 4, keepsZeros = false) {
  if (!Number.isFinite(value)) return "–";
  const size = Math.abs(value);
  if (size >= 1e12 || (size > 0 && size < 1e-4)) return value.toExponential(digits - 1);
  if (size >= 10 ** digits) return value.toLocaleString("en", { maximumFractionDigits: 0 });
  return value.toLocaleString("en", { minimumSignificantDigits: keepsZeros ? digits : 1, maximumSignificantDigits: digits });
}

// With enough digits to show a change of the size `step`, however far the value lies from zero.
export function precise(value, step, fewest = 4, keepsZeros = true) {
  const digits = Math.floor(Math.log10(Math.abs(value))) - Math.floor(Math.log10(Math.abs(step))) + 1;
  return number(value, Number.isFinite(digits) ? Math.min(12, Math.max(fewest, digits)) : fewest, keepsZeros);
}

export const signed = (value, digits) => (value > 0 ? "+" : "") + number(value, digits);
export const plural = (count, noun) => `${number(count, 9)} ${noun}${count === 1 ? "" : "s"}`;
export const bytes = (count) => (count < 1e6 ? `${number(count / 1e3, 3)} kB` : `${number(count / 1e6, 3)} MB`);
export const spaced = (name) => name.replaceAll("_", " ");

export function duration(seconds) {
  const units = [[31557600, "years", 2], [86400, "days", 2], [3600, "h", 2], [60, "min", 2], [1, "s", 1]];
  const [size, unit] = units.find(([size, , least]) => seconds >= size * least) ?? [0.001, "ms"];
  return `${number(seconds / size, 2)} ${unit}`;
}

export function age(milliseconds) {
  if (!Number.isFinite(milliseconds)) return "–";
  return milliseconds < 10_000 ? `${Math.max(0, Math.floor(milliseconds / 1000))} s` : duration(milliseconds / 1000);
}

export function clock(milliseconds) {
  const moment = new Date(milliseconds ?? NaN);
  return Number.isNaN(moment.getTime()) ? "–" : moment.toLocaleString("sv");
}

const TONES = { good: "good", suspect: "bad", bad_input: "bad", old: "bad", no_value: "" };
export const toneOf = (state) => TONES[state] ?? "warn";

// `moment` has the server's time, and whether the page is following it.
export const ageOf = (newest, moment) => (newest.quality ? moment.now - newest.born : NaN);
export const isOld = (newest, moment) => ageOf(newest, moment) > newest.patience;

// A quality stands as such only while the value is fresh and the page is live.
export function qualityOf(newest, moment) {
  if (!newest?.quality) return [badge("no value", "")];
  const was = `was ${spaced(newest.quality)}`;
  if (isOld(newest, moment)) return [badge("old", "bad"), " ", element("small", "", was)];
  return [moment.isLive && newest.is_here ? badge(spaced(newest.quality), toneOf(newest.quality)) : badge(was, "")];
}

const ONE_DECIMAL = { minimumFractionDigits: 1, maximumFractionDigits: 1, signDisplay: "exceptZero" };

export function driftOf({ drift, is_drifting }) {
  const score = Number.isFinite(drift) ? drift.toLocaleString("en", ONE_DECIMAL) : "–";
  return is_drifting ? [score, " ", badge("drifting", "warn")] : [score];
}

export function errorOf({ error, has_large_error }) {
  const figure = number(error, 3, true);
  return has_large_error ? [figure, " ", badge("large", "warn")] : [figure];
}
