// One unit: for each of its models the newest value, the trend, the lab results and what the model knows.

import { badge, element, fill, fillTable, write } from "./dom.js";
import { RegionMap, paint } from "./plots.js";
import { Trend } from "./trend.js";
import {
  Z_95, age, ageOf, bytes, clock, driftOf, errorOf, isOld, number, plural, precise, qualityOf, signed, spaced, toneOf,
} from "./words.js";

const MOST_LISTED = 50;
const EFFECT_HEADS = ["Gain", "Dead time", "Time constant", "Confidence"];

export function tableCard(cards, names, title, subtitle, heads, rows, className = "") {
  const card = cards.card("table", names, ({ root }) => className && root.classList.add(className));
  write(card, { title, subtitle });
  fillTable(card, heads, rows);
  card.head.hidden = !heads.some(Boolean);
}

function whenOf(newest, moment) {
  if (!newest?.quality) return "Nothing has come since the start.";
  const came = `came ${age(moment.now - newest.seen)} ago`;
  if (newest.time === null) return came;
  const isAtOnce = Math.abs(newest.seen - newest.time) < 10_000;
  return `${age(ageOf(newest, moment))} old, of ${clock(newest.time)}${isAtOnce ? "" : `; it ${came}`}`;
}

// `words` spell the value with its unit, where that is known.
export function drawSeries(cards, names, title, subtitle, { newest, past, words }, moment, figures = []) {
  const card = cards.card("series", names, (made) => {
    made.trend = new Trend(made.trend, title);
    made.destroy = () => made.trend.destroy();
  });
  write(card, {
    title,
    subtitle,
    value: words ?? precise(newest?.value, newest?.deviation),
    spread: newest?.deviation && newest.value !== null ? `± ${number(Z_95 * newest.deviation, 2)}` : "",
    when: whenOf(newest, moment),
    reason: newest?.reason ?? "",
  });
  card.value.classList.toggle("muted", !newest || isOld(newest, moment) || !moment.isLive);
  fill(card.quality, qualityOf(newest, moment));
  fill(card.figures, figures.map(([name, ...value]) => element("div", "", element("dt", "", name), element("dd", "", ...value))));
  card.trend.show(past);
}

const placeName = (past, place) => (place === null ? "–" : past.is_timed ? clock(place) : `record ${number(place, 12)}`);

function drawLabels(cards, names, { target, past }) {
  const { places, label, value, new_offset, outcome } = past.labels;
  const rows = [...places.keys()].slice(-MOST_LISTED).reverse().map((at) => {
    const miss = value[at] === null || label[at] === null ? null : label[at] - value[at];
    const fate = outcome[at] === "learned" ? "learned" : badge(spaced(outcome[at]), "warn");
    return [placeName(past, places[at]), number(label[at], 7), precise(value[at], miss), signed(miss, 2), signed(new_offset[at], 2), fate];
  });
  const heads = ["Sample", "Lab result", "Served then", "Difference", "Offset after", "Outcome"];
  if (rows.length) tableCard(cards, [...names, "labels"], `Lab results of ${target}`, "the latest first", heads, rows);
}

// Each reason that the history holds, with how often and when last it was given.
export function drawDoubts(cards, names, past) {
  const doubts = new Map();
  past.quality.forEach((quality, at) => {
    if (!quality) return;
    const name = `${quality} ${past.reason[at]}`;
    const count = (doubts.get(name)?.count ?? 0) + 1;
    doubts.delete(name);
    doubts.set(name, { count, at });
  });
  const rows = [...doubts.values()].slice(-MOST_LISTED).reverse().map(({ count, at }) => {
    const quality = past.quality_names[past.quality[at]];
    return [placeName(past, past.places[at]), badge(spaced(quality), toneOf(quality)), number(count), past.reasons[past.reason[at]] ?? "–"];
  });
  const subtitle = `among the last ${plural(past.places.length, "value")}`;
  if (rows.length) tableCard(cards, [...names, "doubts"], "Why values were not good", subtitle, ["Last", "Quality", "Values", "Reason"], rows);
}

function drawInputs(cards, names, step, { target, inputs, model }) {
  const heads = inputs.some((input) => input.effect) ? EFFECT_HEADS : [];
  const rows = inputs.map(({ name, value, doubt, effect }) => [
    doubt ? [name, " ", badge("suspect", "bad"), element("small", "reason", doubt)] : name,
    number(value, 5),
    ...heads.map((head, at) => (effect ? effect[head] || "–" : at ? [] : element("span", "muted", "unused"))),
  ]);
  const more = step.input_count > inputs.length ? `${inputs.length} of ${plural(step.input_count, "input")}` : "";
  const none = model?.effects && !heads.length ? "the lab results show no effect of any input yet" : "";
  const subtitle = model ? none || more : "the model is not in memory, and shows with the unit's next record";
  tableCard(cards, [...names, "inputs"], `What moves ${target}`, subtitle, ["Input", "Newest", ...heads], rows);
}

// The whole sentence, with its asides faint and its conclusion on a line of its own.
function sentence(rule) {
  const parts = rule.split(/(\(half at [^)]*\)|(?<=, )then .*)/);
  return element("span", "", ...parts.map((part, at) => (at % 2 ? element("span", part[0] === "(" ? "aside" : "then", part) : part)));
}

function drawRules(cards, names, { rules, bytes: size }, past) {
  const card = cards.card("rules", names);
  const recent = (past?.rule ?? []).filter((rule) => rule >= 0).slice(-300);
  const shares = rules.map((_, rule) => recent.filter((each) => each === rule).length / (recent.length || 1));
  const rank = (rule) => shares[rule] + (rule === recent.at(-1));
  write(card, { subtitle: `${plural(rules.length, "rule")}, ${bytes(size)}; the newest value's first, each with its share of the last ${recent.length}` });
  fill(card.list, [...rules.keys()].sort((one, other) => rank(other) - rank(one)).map((rule) => element(
    "li", rule === recent.at(-1) ? "firing" : "",
    element("span", "muted", `${rule}`), sentence(rules[rule]), element("span", "muted", `${Math.round(100 * shares[rule])}%`),
  )));
}

function drawRegions(cards, names, target, { map, bytes: size }) {
  const card = cards.card("regions", names, (made) => {
    made.chart = new RegionMap(made.map);
    made.destroy = () => made.chart.destroy();
    paint(made.scale, [[0, 1, 2, 3, 4, 5, 6, 7, 8]]);
  });
  const [low, high] = card.chart.show(map);
  write(card, {
    subtitle: `${plural(map.regions, "region")}, ${bytes(size)}; ${map.boxes.length} in this slice`,
    target, low: precise(low, (high - low) / 10, 3), high: precise(high, (high - low) / 10, 3),
    note: map.point ? "steady, with the other inputs at their newest values" : "steady, with unknown inputs at mid-range",
  });
}

function figuresOf({ newest, past, model }, moment) {
  if (!newest) return [];
  const [label, place] = [past.labels.label.at(-1), past.labels.places.at(-1)];
  const sampled = past.is_timed && place != null ? [" ", element("small", "", `${age(moment.now - place)} old`)] : [];
  return [
    ["Last lab result", number(label, 7), ...sampled],
    [newest.scored ? `RMSE over ${plural(newest.scored, "result")}` : "RMSE", ...errorOf(newest)],
    ["Hold-last's RMSE", number(newest.hold_last_error, 3, true)],
    ["Offset", signed(model?.offset ?? past.labels.new_offset.at(-1), 3)],
    ["Drift score", ...driftOf(model ?? newest)],
  ];
}

export function drawModel(cards, key, step, moment) {
  for (const output of step.outputs) {
    const names = [key, step.name, output.output];
    const { model, past, target } = output;
    drawSeries(cards, names, `${output.output} for ${target}`, step.type, output, moment, figuresOf(output, moment));
    if (!past) continue;
    drawInputs(cards, names, step, output);
    drawLabels(cards, names, output);
    if (model?.rules?.length) drawRules(cards, names, model, past);
    if (model?.map) drawRegions(cards, names, target, model);
    drawDoubts(cards, names, past);
  }
}
