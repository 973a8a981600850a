// Polls /view while the page is visible, and draws it. Users' text goes in through textContent only.

import { number, paint, regionMap, seriesChart, sparkline } from "./charts.js";

const POLL_MILLISECONDS = 400;
const READINGS_KEPT = 150;
const READINGS_PER_RATE = 6;

const flows = new Map();
const readings = [];
const byId = (id) => document.getElementById(id);
let isPaused = false;

class Reading {
  constructor(values) {
    this.seconds = performance.now() / 1000;
    this.values = new Map(values.map(([series, value]) => [series.join("\n"), value]));
    this.buckets = Map.groupBy(values.filter(([[name]]) => name === "latency_seconds_bucket"), ([[, flow]]) => flow);
  }

  get(...series) {
    return this.values.get(series.join("\n"));
  }
}

const latest = (...series) => readings.at(-1).get(...series);

function rateAt(place, series) {
  const [before, after] = [readings[Math.max(0, place - READINGS_PER_RATE)], readings[place]];
  return Math.max(0, after.get(...series) - before.get(...series)) / (after.seconds - before.seconds);
}

const rate = (...series) => rateAt(readings.length - 1, series);
const duration = (seconds) => {
  const [size, unit] = [[3600, "h"], [60, "min"], [1, "s"]].find(([size]) => seconds >= size) ?? [0.001, "ms"];
  return `${number(seconds / size, 2)} ${unit}`;
};
const bytes = (count) => (count < 1e6 ? `${number(count / 1e3, 3)} kB` : `${number(count / 1e6, 3)} MB`);
const plural = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

function slowestPercent(flow) {
  const before = readings[0].buckets.get(flow);
  const counts = readings.at(-1).buckets.get(flow).map(([series, count], at) => [series[2], count - before[at][1]]);
  const total = counts.at(-1)[1];
  if (!(total > 0)) return "–";
  const [bound] = counts.find(([, count]) => count >= 0.99 * total);
  return bound === "+Inf" ? `> ${duration(counts.at(-2)[0])}` : `≤ ${duration(bound)}`;
}

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

// A copy of a template, with its parts by name.
function stamp(template) {
  const root = byId(template).content.firstElementChild.cloneNode(true);
  const parts = [...root.querySelectorAll("[data-part]")].map((part) => [part.dataset.part, part]);
  return { root, ...Object.fromEntries(parts) };
}

// Unchanged content is left alone, so that it can be selected and copied.
function write(parts, texts) {
  for (const [name, text] of Object.entries(texts)) {
    if (parts[name].textContent !== text) parts[name].textContent = text;
  }
}

function fill(parent, children) {
  const isSame = children.length === parent.children.length && children.every((child, at) => child.isEqualNode(parent.children[at]));
  if (!isSame) parent.replaceChildren(...children);
}

function badge(target, text, tone) {
  if (target.textContent !== text) target.textContent = text;
  target.className = `badge ${tone}`;
}

function score(flow, step, target) {
  const scored = latest("labels_scored_total", flow, step, target);
  if (!scored) return "no label scored yet";
  const [ours, theirs] = ["squared_error_total", "hold_last_squared_error_total"].map((name) =>
    number(Math.sqrt(latest(name, flow, step, target) / scored), 3, true));
  return `RMSE ${ours} against ${theirs} for holding the last label, over ${plural(scored, "label")}`;
}

function drawSeries(card, title, subtitle, servedName, series) {
  const [deviation, quality] = [series.deviations?.at(-1), series.qualities?.at(-1)];
  const spread = deviation == null ? "" : `± ${number(1.96 * deviation, 2)}`;
  write(card, { title, subtitle, servedName, spread, reason: series.reason ?? "", value: number(series.served.at(-1), 4, true) });
  badge(card.quality, quality?.replace("_", " ") ?? "", { good: "good", bad_input: "bad", suspect: "bad" }[quality] ?? "warn");
  card.bandName.hidden = !series.deviations;
  card.doubtName.hidden = !series.qualities?.some((each) => each !== "good");
  card.chart.setAttribute("aria-label", `${title}: served against actual`);
  seriesChart(card.chart, series);
}

// The whole sentence, with its asides faint and its conclusion on a line of its own.
function sentence(rule) {
  const parts = rule.split(/(\(half at [^)]*\)|(?<=, )then .*)/);
  return element("span", "", ...parts.map((part, at) => (at % 2 ? element("span", part[0] === "(" ? "aside" : "then", part) : part)));
}

function drawRules(card, rules, strongest, size) {
  const recent = strongest.filter((rule) => rule !== null);
  const shares = rules.map((_, rule) => recent.filter((each) => each === rule).length / (recent.length || 1));
  const rank = (rule) => shares[rule] + (rule === recent.at(-1));
  const order = [...rules.keys()].sort((one, other) => rank(other) - rank(one));
  write(card, { subtitle: rules.length ? `${plural(rules.length, "rule")}, ${size}; the latest first, each with its share of the chart` : "none yet" });
  fill(card.list, order.map((rule) => element(
    "li", rule === recent.at(-1) ? "firing" : "",
    element("span", "muted", `${rule}`), sentence(rules[rule]), element("span", "muted", `${Math.round(100 * shares[rule])}%`),
  )));
}

function drawRegions(card, target, size) {
  const map = target.model;
  card.chart.parentElement.hidden = card.scale.parentElement.hidden = !map;
  if (!map) return write(card, { subtitle: "none yet" });
  const [low, high] = paint(card.surface, map.surface);
  paint(card.scale, [[0, 1, 2, 3, 4, 5, 6, 7, 8]]);
  regionMap(card.chart, card.surface, map, target.trail);
  const subtitle = `${plural(map.regions, "region")}, ${size}; ${map.boxes.length} in this slice`;
  return write(card, { subtitle, target: target.target, low: number(low, 3), high: number(high, 3) });
}

function drawEffects(card, target) {
  const row = (tag, cells) => element("tr", "", ...cells.map((text) => element(tag, "", text)));
  const [first] = target.effects;
  const unused = target.unused.slice(0, 20).join(", ") + (target.unused.length > 20 ? ` and ${target.unused.length - 20} more` : "");
  card.root.hidden = !(first || unused);
  write(card, {
    title: `What moves ${target.target}`,
    subtitle: target.offset == null ? "" : `offset ${number(target.offset, 3)}`,
    unused: unused && `Unused: ${unused}`,
  });
  badge(card.drift, target.is_drifting ? "drifting" : "", "warn");
  fill(card.list, first ? [row("th", Object.keys(first)), ...target.effects.map((effect) => row("td", Object.values(effect)))] : []);
}

class FlowSection {
  constructor(name) {
    this.name = name;
    this.parts = stamp("flow");
    this.cards = new Map();
    this.key = null;
    this.parts.keys.id = `keys-${name}`;
    this.parts.key.setAttribute("list", this.parts.keys.id);
    // A browser offers only the keys that match what the box holds.
    this.parts.key.onfocus = () => Object.assign(this.parts.key, { placeholder: this.key ?? "", value: "" });
    this.parts.key.onchange = () => {
      this.key = this.parts.key.value || this.key;
      this.parts.key.blur();
    };
    byId("flows").append(this.parts.root);
  }

  card(template, ...names) {
    const id = JSON.stringify([template, ...names]);
    if (!this.cards.has(id)) {
      this.cards.set(id, stamp(template));
      this.parts.cards.append(this.cards.get(id).root);
    }
    return this.cards.get(id);
  }

  draw(view) {
    this.drawHead(view);
    for (const step of view.steps) {
      if (step.type === "edges") this.drawCamera(step, view);
      else for (const target of step.targets) this.drawModel(step, target);
    }
    const letters = this.card("letters");
    letters.root.hidden = !view.dead_letters.length;
    fill(letters.list, view.dead_letters.toReversed().map((cells) => element("tr", "", ...cells.map((text) => element("td", "", text)))));
  }

  drawHead(view) {
    const { name, parts } = this;
    const state = [
      [!latest("broker_connected", name), "cannot reach Kafka", "bad"],
      [!latest("ready", name), "starting", "warn"],
      [!latest("tasks", name), view.is_finite ? "standing by or finished" : "standing by", ""],
      [latest("camera_connected", name) === 0, "camera down", "bad"],
      ...["frozen", "blocked", "blurred", "moved"].map((state) => [latest("camera_state", name, state) > 0, `camera ${state}`, "bad"]),
      [true, latest("tasks", name) > 1 ? plural(latest("tasks", name), "task") : "running", "good"],
    ].find(([holds]) => holds);
    badge(parts.state, ...state.slice(1));
    write(parts, {
      name,
      rateName: "Records/s",
      rate: number(rate("records_in_total", name), 3),
      lag: number(latest("lag_records", name)),
      latency: slowestPercent(name),
      read: number(latest("records_in_total", name)),
      dead: number(latest("dead_letters_total", name)),
      keyField: view.key_field ?? "",
    });
    sparkline(parts.rates, readings.map((_, place) => rateAt(place, ["records_in_total", name])).filter(Number.isFinite));
    sparkline(parts.lags, readings.map((reading) => reading.get("lag_records", name) ?? 0));
    parts.chooser.hidden = !view.key_field;
    this.key ??= view.key;
    if (document.activeElement !== parts.key) {
      parts.key.value = this.key ?? "";
      fill(parts.keys, view.keys.map((key) => new Option(key, key)));
    }
  }

  drawModel(step, target) {
    const isFuzzy = step.type === "fuzzy";
    const card = this.card("series", step.name, target.target);
    const kind = isFuzzy ? "Virtual feature" : "Prediction";
    drawSeries(card, `${kind} of ${target.target}`, `${target.output}, from ${step.inputs}`, kind, target);
    write(card, { score: score(this.name, step.name, target.target) });
    const size = bytes(target.model_bytes);
    if (isFuzzy) drawRules(this.card("rules", step.name, target.target), target.model ?? [], target.strongest, size);
    else if (step.type === "rbf") drawRegions(this.card("regions", step.name, target.target), target, size);
    else card.root.classList.replace("wide", "full");
    drawEffects(this.card("effects", step.name, target.target), target);
    const late = this.card("series", step.name, target.target, "late");
    late.root.classList.replace("wide", "full");
    late.root.hidden = !target.late.served.length;
    if (!late.root.hidden) {
      drawSeries(late, `Late labels of ${target.target}`, "each beside the value served for its sample", "Served then", target.late);
    }
  }

  drawCamera(step, view) {
    const card = this.card("camera", step.name);
    const { frame } = step;
    const count = frame?.number == null ? "" : `frame ${number(frame.number)}, `;
    const fault = frame?.state && frame.state !== "good" ? `; the camera is ${frame.state}` : "";
    write(card, {
      title: step.has_edges ? "Camera and edges" : "Camera and tools",
      subtitle: frame ? `${count}${frame.width} × ${frame.height}${fault}` : "waiting for a frame",
    });
    card.edges.hidden = !step.has_edges;
    card.edges.parentElement.classList.toggle("alone", !step.has_edges);
    for (const part of ["picture", "edges"]) {
      if (frame?.[part] && card[part].src !== frame[part]) card[part].src = frame[part];
    }
    const facts = [...(frame?.facts ?? [])];
    if (step.is_first && latest("camera_frames_total", this.name) !== undefined) {
      facts.unshift(
        ["Connection", latest("camera_connected", this.name) ? "up" : view.tasks ? "down" : "not read here"],
        ["Frames received per second", number(rate("camera_frames_total", this.name), 3)],
        ["Age of the newest frame", duration(latest("camera_frame_age_seconds", this.name))],
        ["Dropped frames", number(latest("camera_dropped_frames_total", this.name))],
        ["Damaged frames", number(latest("camera_damaged_frames_total", this.name))],
        ["Reconnects", number(latest("camera_reconnects_total", this.name))],
      );
    }
    const health = this.card("health", step.name);
    write(health, { title: step.is_first ? "Camera" : step.name, subtitle: step.is_first ? (view.camera_problem ?? "") : "" });
    fill(health.list, facts.flatMap(([name, value]) => [element("dt", "", name), element("dd", "", value)]));
  }
}

function draw(view) {
  readings.push(new Reading(view.values));
  readings.splice(0, readings.length - READINGS_KEPT);
  document.title = `${view.pipeline} · streamcell`;
  byId("pipeline").textContent = view.pipeline;
  const [problem] = [...view.stuck, ...view.unready];
  badge(byId("status"), problem ?? "live", view.stuck.length ? "bad" : problem ? "warn" : "good");
  const memory = latest("process_resident_memory_bytes");
  const load = memory ? [`${number(Math.round(100 * rate("process_cpu_seconds_total")))}% of a core`, bytes(memory)] : [];
  byId("process").textContent = [plural(latest("workers"), "worker"), ...load].join(" · ");
  for (const [name, flow] of Object.entries(view.flows)) {
    if (!flows.has(name)) flows.set(name, new FlowSection(name));
    flows.get(name).draw(flow);
  }
}

async function poll() {
  const chosen = [...flows].filter(([, flow]) => flow.key).map(([name, flow]) => [name, flow.key]);
  let view;
  try {
    // Built from the origin, because fetch refuses an address that holds a password.
    const address = new URL(`view?${new URLSearchParams(chosen)}`, location.origin + location.pathname);
    view = await (await fetch(address, { signal: AbortSignal.timeout(10_000) })).json();
  } catch {
    badge(byId("status"), "no answer; trying again", "bad");
  }
  byId("flows").classList.toggle("stale", !view);
  if (view && !isPaused) draw(view);
}

byId("pause").onclick = ({ target }) => {
  isPaused = !isPaused;
  target.textContent = isPaused ? "Resume" : "Pause";
  target.setAttribute("aria-pressed", isPaused);
  if (isPaused) badge(byId("status"), "page paused", "");
};

for (;;) {
  if (!(isPaused || document.hidden)) await poll().catch(reportError);
  await new Promise((resume) => setTimeout(resume, POLL_MILLISECONDS));
}
